"""Where a ZeRO-3 weight is gathered, and when it is released.

Between uses, a partitioned parameter is an empty tensor. Each rank holds only `parameter.ds_tensor`, its 1 / world_size
slice of the flattened weight. To gather the weight is to all-gather these slices, so that `parameter.data` has its full
shape on every rank. To release it is to free that copy again. There are two schedules, and the
planner picks the faster one that fits in memory.

**Gathered by block** (`gathers_by_block`), when the weights are too large to keep. The model's code never asks for a
weight. `deepspeed.initialize` puts hooks on the modules, and for each micro-batch they do this:

1. Before a module's forward, all-gather its parameters, and start to prefetch those of the modules that follow. The
   call is `all_gather_coalesced`, under DeepSpeed's `PartitionedParameterCoordinator.fetch_sub_module`.
2. After its forward, release them, unless they are needed again within `stage3_max_reuse_distance` elements.
3. Before its backward, all-gather them again.
4. After its backward, release them. Their gradients are reduce-scattered, so that each rank gets those of its slices.

`gather_by_block`, below, makes a whole transformer block the module in these steps. Two rules follow for a model's
code. A weight can be read only while the module that owns it, or its block, is being called. And all ranks must call
the same modules in the same order, because an all-gather waits for every rank.

**Kept gathered**, when the weights fit. Frozen weights are never partitioned, and the model has no hooks. A trained
weight stays whole too, but the optimizer updates only this rank's slice of it. So it is all-gathered once after each
optimizer step, by `_gather_resident` in `engine.py`.

Even when blocks are gathered, two kinds of weight are kept in this second way: tensors under
`stage3_param_persistence_threshold` elements, such as norms, and the LoRA matrices, which are joined into one flat
parameter and gathered in one message (`flat.py`).

Nothing uses DeepSpeed's `GatheredParameters`: loading and saving work on slices. Weights are all-gathered in three more
places: in `slices.py`, where ranks share the reading of a weight that each of them keeps whole, in `Engine.gathered`,
once for a whole rollout, and in `frozen.py`, for a teacher or a reference model.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module
from torch import nn

from finetune.distributed.zero import temporary_attribute


def gather_by_block(blocks: Iterable[nn.Module]) -> None:
    """Have ZeRO-3 gather all the weights of each block together, just before the block runs.

    DeepSpeed calls such a block a leaf module, and puts no hooks on its children. That makes one all-gather for the
    block, instead of one for each linear layer, norm and adapter. Call this before `deepspeed.initialize`.
    """
    for block in blocks:
        set_z3_leaf_module(block, True)
        if any(parameter.requires_grad for parameter in block.parameters()):
            block.register_forward_pre_hook(_require_input_grad, with_kwargs=True)


def further_leaves_checked(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context for `deepspeed.initialize` that fits the leaf modules which a user's file adds to our blocks.

    `leaf_module` and `stage3_module_granularity_threshold` can make any module a leaf. But a leaf must be called, with
    an input that has a gradient. That rules out an embedding, a module that holds the blocks, a list of parameters,
    and a layer whose weights another module uses, as the chunked head does. Those keep their ordinary hooks.
    """
    blocks = set(filter(z3_leaf_module, model.modules()))
    set_up_hooks = DeepSpeedZeRoOffload.setup_zero_stage3_hooks

    def check_and_set_up_hooks(offload: Any) -> None:
        in_blocks = {inner for block in blocks for inner in block.modules()}
        owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
        for leaf in filter(z3_leaf_module, model.modules()):
            if leaf in in_blocks:
                continue
            is_shared = any(owners[id(parameter)] > 1 for parameter in leaf.parameters())
            has_no_input = any(isinstance(inner, nn.Embedding | nn.ParameterList) for inner in leaf.modules())
            if is_shared or has_no_input or not blocks.isdisjoint(leaf.modules()):
                set_z3_leaf_module(leaf, False)
            else:
                gather_by_block([leaf])
        set_up_hooks(offload)

    return temporary_attribute(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks", check_and_set_up_hooks)


def _require_input_grad(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Make the hidden states, [batch, tokens, hidden_size], a positional argument that requires a gradient.

    DeepSpeed takes the gradient of a block's positional input as the sign that its backward is over. Without one, as
    after a frozen embedding, it would reduce the block's gradients before they are computed.
    """
    if not args and "hidden_states" in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("hidden_states"),)
    if args and torch.is_grad_enabled() and not args[0].requires_grad and args[0].is_floating_point():
        args = (args[0].detach().requires_grad_(), *args[1:])
    return args, kwargs
