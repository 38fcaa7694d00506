"""The repeated blocks of a decoder or a tower: the unit of gathering and of activation checkpointing."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that transformers marks as blocks. They take their hidden states first."""
    modules = dict(model.named_modules())
    marked = [name for name, module in modules.items() if isinstance(module, GradientCheckpointingLayer)]
    # In code from before that mark, they are the members of a list.
    listed = [name for name in modules if isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)]
    blocks: dict[str, nn.Module] = {}
    for name in marked or listed:
        if not name.startswith(tuple(f"{block}." for block in blocks)):
            blocks[name] = modules[name]
    return blocks
