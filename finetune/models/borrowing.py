"""Which tensors a reference model or a teacher takes from the trained model, and which it holds itself."""

from collections.abc import Iterator

import torch
from torch import nn

from finetune.models.adapter import LORA_TENSOR
from finetune.models.causal_lm import CausalLM
from finetune.models.spec import ModelSpec
from finetune.models.weights import plain_name

# Gathering a smaller tensor would cost more time than partitioning it saves memory.
_SMALLEST_VECTOR = 1 << 16


def borrow_frozen_tensors(model: nn.Module, spec: ModelSpec, lender: CausalLM) -> set[str]:
    """Replace each tensor that is frozen in `lender`, by the lender's, unless the adapter has it. Return the names."""
    lent = {name: getattr(module, attribute) for name, module, attribute in _tensors(lender.model)}
    places = [(*place, getattr(*place[1:])) for place in _tensors(model)]
    # A tied weight has several names, of which an adapter may have only one.
    kept = {
        id(tensor)
        for name, _, _, tensor in places
        if name in spec.initial_adapter.specs or spec.frozen_modules.holds(name)
    }
    borrowed = set()
    for name, module, attribute, tensor in places:
        theirs = lent.get(name)
        if type(theirs) is type(tensor) and theirs is not None and not theirs.requires_grad and id(tensor) not in kept:
            setattr(module, attribute, theirs)
            borrowed.add(name)
    return borrowed


def is_partitioned_when_frozen(name: str, parameter: torch.Tensor) -> bool:
    """Tell whether a frozen model partitions a parameter that it does not borrow. A quantized matrix is one vector."""
    return not LORA_TENSOR.fullmatch(name) and (parameter.ndim > 1 or parameter.numel() >= _SMALLEST_VECTOR)


def _tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the plain name, the module and the attribute of each parameter and buffer."""
    for prefix, module in model.named_modules():
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield plain_name(f"{prefix}.{attribute}".removeprefix(".")), module, attribute
