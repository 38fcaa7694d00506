"""Importing torch, transformers and DeepSpeed without the garbage collector's cost."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_imports() -> Iterator[None]:
    """Pause the garbage collector for a block of imports, and then hide what they made from it.

    They make millions of objects that last as long as the process. Each full collection would walk all of them, and
    DeepSpeed asks for one here and there.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
