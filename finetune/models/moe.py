"""Mixture-of-experts blocks: their forward pass through `kernels/experts.py`, and how evenly they use their experts.

The modules keep transformers' and peft's names, so checkpoints and adapters do not depend on any of this. Experts that
are tuned in full, and those of an architecture that we do not know, keep transformers' own forward pass.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn

from finetune.distributed.subgroups import Subgroup
from finetune.kernels.experts import ExpertLayer, Matrices, experts_at_once, routed_experts
from finetune.kernels.grouped import StackedLora
from finetune.models.family import Family
from finetune.models.owned_experts import ExpertLoader, on_device
from finetune.models.quantization import Layout

PROJECTIONS = ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class MoeBlock:
    """A block's router (`gate`), routed `experts` and `shared_experts`, with the sizes of the routed ones."""

    name: str
    module: Any

    @property
    def experts(self) -> Any:
        """The module that has the experts' fused tensors, under any LoRA layers."""
        return self.module.experts.get_base_layer() if self.adapters else self.module.experts

    @property
    def adapters(self) -> dict[str, Any]:
        """The LoRA layers, which peft nests, by the name of the tensor that each adapts."""
        return {each.parameter_name: each for each in self.module.experts.modules() if isinstance(each, ParamWrapper)}

    @property
    def count(self) -> int:
        """The number of routed experts."""
        return self.experts.num_experts

    @property
    def hidden_size(self) -> int:
        """The width of an expert's input and output."""
        return self.experts.hidden_dim

    @property
    def intermediate_size(self) -> int:
        """The width of an expert's gate projection."""
        return self.experts.intermediate_dim

    @property
    def is_frozen(self) -> bool:
        """Whether the experts' own weights are frozen. They may still have LoRA."""
        return not any(parameter.requires_grad for parameter in self.experts.parameters())

    @property
    def tensors(self) -> dict[str, str]:
        """The plain name of each of the experts' fused tensors, by its attribute."""
        return {attribute: f"{self.name}.experts.{attribute}" for attribute in PROJECTIONS}

    def at_once(self, *, copies: bool, on_gpu: bool) -> int:
        """Return how many experts are run together. `copies` says that they are dequantized or streamed in for that."""
        rank = max((layer.r["default"] for layer in self.adapters.values()), default=0)
        weights = 3 * self.hidden_size * self.intermediate_size
        return experts_at_once(self.count, weights, rank, copies=copies, on_gpu=on_gpu)


def find_moe_blocks(family: Family, model: nn.Module) -> list[MoeBlock]:
    """Return the mixture-of-experts blocks whose arithmetic we know."""
    modules = model.named_modules() if family.is_known else ()
    return [MoeBlock(name, module) for name, module in modules if family.blocks.is_moe(module)]


def frozen_experts(family: Family, model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Return the module and the attribute of each frozen fused tensor of such blocks, by its plain name."""
    blocks = (block for block in find_moe_blocks(family, model) if block.is_frozen)
    return {name: (block.experts, attribute) for block in blocks for attribute, name in block.tensors.items()}


class ExpertLoad:
    """Counts, on the device, how many training tokens each expert of each layer gets from this rank."""

    def __init__(self, layers: int, experts: int, device: torch.device) -> None:
        self._counts, self._one = torch.zeros(layers, experts, device=device), torch.ones((), device=device)
        # A layer that runs in tiles reports its tokens in several calls.
        self._still_to_count = [0] * layers

    @contextmanager
    def counting(self, tokens: int) -> Iterator[None]:
        """Count each layer's first `tokens`. Evaluation, dummy tokens and recomputation stay outside the block."""
        self._still_to_count = [tokens] * len(self._counts)
        try:
            yield
        finally:
            self._still_to_count = [0] * len(self._counts)

    def add(self, layer: int, choices: torch.Tensor) -> None:
        """Count one layer's choices, [tokens, top_k]."""
        if tokens := min(len(choices), self._still_to_count[layer]):
            chosen = choices[:tokens].flatten()
            self._counts[layer].scatter_add_(0, chosen, self._one.expand(len(chosen)))
            self._still_to_count[layer] -= tokens

    def take_metrics(self, sum_over_ranks: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, float]:
        """Describe the counts since the last call, and reset them.

        `expert_imbalance` is the busiest expert's tokens over the mean, averaged over the layers, so 1 is even.
        `idle_experts` is the share of the experts that got no token.
        """
        counts = sum_over_ranks(self._counts).cpu().double()
        self._counts.zero_()
        imbalance, idle = (counts.amax(1) / counts.mean(1)).mean(), (counts == 0).double().mean()
        return {"expert_imbalance": imbalance.item(), "idle_experts": idle.item()}


def count_experts(blocks: list[MoeBlock], device: torch.device) -> ExpertLoad:
    """Give the blocks a forward method that counts their routing, and return the counter."""
    load = ExpertLoad(len(blocks), blocks[0].count, device)
    for index, block in enumerate(blocks):
        block.module.forward = partial(_moe_forward, block.module, partial(load.add, index))
    return load


def _moe_forward(block: Any, count: Callable[[torch.Tensor], None], hidden: torch.Tensor) -> torch.Tensor:
    """The routed experts come last, which lets activation checkpointing skip them when it recomputes the block."""
    _, weights, choices = block.gate(hidden)
    count(choices)
    shared = block.shared_experts(hidden)
    return shared + block.experts(hidden.flatten(0, -2), choices, weights).view_as(hidden)


@dataclass(frozen=True)
class ExpertRunner:
    """Gives the routed experts of built blocks our forward method."""

    layouts: Mapping[str, Layout]
    """The layout of one expert's matrix, by the name of each fused tensor that is quantized."""
    group: Subgroup
    loader: ExpertLoader | None
    """If the rank owns its experts, this loads them. Otherwise they are parameters of the model."""
    streams: bool
    device: torch.device
    fast_swiglu: bool

    def take_over(self, block: MoeBlock) -> None:
        """Replace the forward method of a block's experts, and of the LoRA layers around them."""
        gate_up, down = (self._matrices(block, attribute) for attribute in PROJECTIONS)
        copies = self.streams or any(name in self.layouts for name in block.tensors.values())
        layers, outermost = block.adapters, block.module.experts
        layer = ExpertLayer(
            experts=block.count,
            matrices=(gate_up, down),
            adapters=(_stacked_lora(layers.get(PROJECTIONS[0])), _stacked_lora(layers.get(PROJECTIONS[1]))),
            at_once=block.at_once(copies=copies, on_gpu=self.device.type == "cuda"),
            copies=copies,
            group=self.group,
            swiglu_limit=getattr(block.experts, "swiglu_limit", None),
            fast_swiglu=self.fast_swiglu,
        )
        dropout = getattr(outermost.lora_dropout["default"], "p", 0.0) if layers else 0.0

        def forward(hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            return routed_experts(hidden, choices, weights, layer, dropout if outermost.training else 0.0)

        outermost.forward = forward

    def _matrices(self, block: MoeBlock, attribute: str) -> Matrices:
        name = block.tensors[attribute]
        if self.loader:
            stored = self.loader.load(name, self.group.share(block.count))
        else:
            stored = on_device(getattr(block.experts, attribute))
        layout = self.layouts.get(name)
        return (lambda pieces: map(layout.dequantize, stored(pieces))) if layout else stored


def _stacked_lora(layer: Any) -> StackedLora | None:
    if layer is None:
        return None
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return StackedLora(a, b, layer.r["default"], layer.scaling["default"])
