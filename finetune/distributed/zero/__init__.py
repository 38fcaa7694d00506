"""ZeRO through DeepSpeed. This is the only package that touches DeepSpeed's private attributes.

ZeRO-3 partitions each parameter: every rank keeps one slice of the flattened tensor. In the order that a run uses them:

- `startup.py` joins the process group.
- `construction.py` builds a partitioned model, and `slices.py` loads each rank's slices.
- `gather.py` explains when a weight is all-gathered and released, and sets how many are gathered at once.
- `flat.py` holds all LoRA adapters as one parameter.
- `optimizer.py` creates AdamW, and `engine.py` runs the forward pass, the backward pass and the update.
- `frozen.py` gathers the weights of a teacher or a reference model, which are outside the engine.
- `state.py` gives checkpoints access to the optimizer's state.
"""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def temporary_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an existing attribute to `value` inside the block, and restore it afterwards."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
