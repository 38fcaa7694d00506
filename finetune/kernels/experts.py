"""Runs a layer's frozen routed experts, with any LoRA on them, as one autograd node.

The pairs of a token and a chosen expert are sorted by expert, and run in pieces of a few experts and a bounded number
of rows. So only those few experts are ever dequantized or streamed in, and however skewed the routing is, no
activation has more rows than a piece. Only the layer's input is saved. The backward pass computes the gate and up
projections again, while it has their weights at hand anyway.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune.distributed.expert_parallel import Counts, Dispatcher
from finetune.distributed.subgroups import Subgroup
from finetune.kernels.grouped import GroupedLinear, LoraGradients, Piece, StackedLora, cut_into_pieces
from finetune.kernels.swiglu import swiglu, swiglu_backward

PIECE_ROWS = 8192
_PIECE_EXPERTS = 16
_PIECE_WEIGHTS = 1 << 28
# The columns that a piece's adapters have together. Up to these, a thin product costs little more than one of rank 8.
_LORA_COLUMNS_ON_GPU, _LORA_COLUMNS_ON_CPU = 128, 16
Matrices = Callable[[Sequence[Sequence[int]]], Iterator[torch.Tensor]]
"""Given the experts of each piece, it yields their matrices in turn, as [experts, out_features, in_features]."""


def experts_at_once(experts: int, weights_each: int, lora_rank: int, *, copies: bool, on_gpu: bool) -> int:
    """Return the most experts in a piece. `copies` says that they must be dequantized or streamed in to be used."""
    most = min(_PIECE_EXPERTS, _PIECE_WEIGHTS // weights_each, experts // 4) if copies else experts
    if lora_rank:
        most = min(most, (_LORA_COLUMNS_ON_GPU if on_gpu else _LORA_COLUMNS_ON_CPU) // lora_rank)
    return max(most, 1)


@dataclass(frozen=True)
class ExpertLayer:
    """The routed experts of one layer, as this rank holds them. Under ZeRO-3 they must be gathered when used."""

    experts: int
    """The number of experts on all ranks together."""
    matrices: tuple[Matrices, Matrices]
    """These are for the gate and up projections, side by side, and for the down projection."""
    adapters: tuple[StackedLora | None, StackedLora | None]
    at_once: int
    copies: bool
    """Whether an expert's matrices must be made before they are used, which is then done only if it has a token."""
    group: Subgroup
    swiglu_limit: float | None = None
    """If this is set, the gate is clamped from above, and the up projection from both sides."""
    fast_swiglu: bool = False


def routed_experts(
    hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, layer: ExpertLayer, dropout: float = 0.0
) -> torch.Tensor:
    """Return the weighted sum of the chosen experts' outputs for `hidden`, both [tokens, hidden_size].

    `choices` and their `weights` are [tokens, top_k]. `dropout` applies to the adapters' inputs. All ranks of the
    layer's group must call this together, and run its backward pass together.
    """
    call = _Call(layer, dropout)
    lora = [matrix for each in layer.adapters if each for matrix in (each.a, each.b)]
    # The node comes first, and its output is filled in afterwards. Activation checkpointing stops recomputing a block
    # once the last tensor has been saved, so it then skips the experts and their messages altogether.
    output = _Node.apply(call, hidden, choices, weights, *lora)
    with torch.no_grad():
        output.copy_(call.forward(hidden, choices, weights))
    return output


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "_Call", hidden: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        """Save the input and the routing, and return an uninitialized output."""
        ctx.call = call
        ctx.save_for_backward(hidden, *others[:2])
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the input, of the routing weights and of each adapter's A and B."""
        grad_hidden, grad_weights, grad_lora = ctx.call.backward(*ctx.saved_tensors, grad_output)
        return None, grad_hidden, None, grad_weights, *grad_lora


class _Call:
    """One micro-batch in one layer. The backward pass reuses the forward pass's counts, and so never waits."""

    def __init__(self, layer: ExpertLayer, dropout: float) -> None:
        self._layer, self._dropout = layer, dropout
        # Both passes draw the same masks from this seed, so none is saved.
        self._seed = int(torch.randint(1 << 62, ())) if dropout else 0

    def forward(self, hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return the layer's output, [tokens, hidden_size]."""
        self._counts = Counts.exchange(choices, self._layer.experts, self._layer.group)
        dispatcher = Dispatcher(choices, self._layer.experts, self._layer.group, self._counts)
        return dispatcher.collect(
            self._forward_here(dispatcher.send(hidden), self._sorted(dispatcher, choices, weights))
        )

    def backward(
        self, hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, grad_output: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """Return the gradients of `hidden`, of `weights`, and of the LoRA matrices in peft's layout."""
        dispatcher = Dispatcher(choices, self._layer.experts, self._layer.group, self._counts)
        pairs, sums = (
            self._sorted(dispatcher, choices, weights),
            [LoraGradients(x) if x else None for x in self._layer.adapters],
        )
        grads = self._backward_here(dispatcher.send(hidden), dispatcher.send(grad_output), pairs, sums)
        grad_hidden, grad_weights = map(dispatcher.collect, grads)
        return grad_hidden, grad_weights.to(weights.dtype), [grad for each in sums if each for grad in each.stacked()]

    def _sorted(self, dispatcher: Dispatcher, choices: torch.Tensor, weights: torch.Tensor) -> "_Pairs":
        """Send the routing along with the tokens, and sort the pairs that are this rank's by their expert."""
        layer, top_k = self._layer, choices.shape[1]
        if layer.group.size > 1:
            choices, weights = dispatcher.send(torch.cat([choices.float(), weights.float()], dim=1)).chunk(2, dim=1)
            # This puts the rank's own experts first.
            choices = (choices - layer.group.share(layer.experts).start) % layer.experts
        slots = choices.flatten().argsort(stable=True)[: sum(self._counts.by_expert)]
        return _Pairs(slots, slots // top_k, weights.flatten().index_select(0, slots)[:, None], top_k)

    def _pieces(self, device: torch.device) -> tuple[list[Piece], Callable[[Piece], list[GroupedLinear]]]:
        """Return the pieces, and a function that gives the two projections of each, to be called in their order."""
        layer = self._layer
        counts = dict(zip(layer.group.share(layer.experts), self._counts.by_expert, strict=True))
        pieces = cut_into_pieces(counts, layer.at_once, PIECE_ROWS, device, skips_unused=layer.copies)
        upcoming = [matrices([piece.experts for piece in pieces]) for matrices in layer.matrices]
        random: Any = torch.Generator(device).manual_seed(self._seed) if self._dropout else None

        def projections(piece: Piece) -> list[GroupedLinear]:
            both = zip(upcoming, layer.adapters, strict=True)
            return [GroupedLinear(piece, next(matrices), lora, self._dropout, random) for matrices, lora in both]

        return pieces, projections

    def _forward_here(self, hidden: torch.Tensor, pairs: "_Pairs") -> torch.Tensor:
        """Return the weighted sum of this rank's experts for each token that it has received."""
        total = torch.zeros_like(hidden, dtype=torch.float32)

        def run(rows: slice, gate_up: GroupedLinear, down: GroupedLinear) -> None:
            tokens = pairs.tokens[rows]
            gated = swiglu(self._clamped(gate_up.forward(hidden.index_select(0, tokens))), fast=self._layer.fast_swiglu)
            total.index_add_(0, tokens, down.forward(gated.mul_(pairs.weights[rows])).float())

        pieces, projections = self._pieces(hidden.device)
        for piece in pieces:
            run(piece.rows, *projections(piece))
        return total.to(hidden.dtype)

    def _backward_here(
        self, hidden: torch.Tensor, grad_output: torch.Tensor, pairs: "_Pairs", sums: Sequence[LoraGradients | None]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the gradients of the received tokens and of their routing weights, and add to the adapters' `sums`."""
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weights = grad_hidden.new_zeros(len(hidden), pairs.top_k)

        def run(rows: slice, gate_up: GroupedLinear, down: GroupedLinear) -> None:
            tokens, weights = pairs.tokens[rows], pairs.weights[rows]
            inputs, grad = hidden.index_select(0, tokens), grad_output.index_select(0, tokens)
            projected, grad_weighted = gate_up.forward(inputs), down.backward(grad)
            clamped, grad_gated = (
                self._clamped(projected),
                torch.mul(grad_weighted, weights, out=torch.empty_like(grad_weighted)),
            )
            grad_projected, gated = swiglu_backward(clamped, grad_gated, fast=self._layer.fast_swiglu)
            if clamped is not projected:
                grad_projected.mul_(clamped == projected)
            grad_weights.view(-1).index_copy_(0, pairs.slots[rows], grad_weighted.float().mul_(gated).sum(1))
            grad_hidden.index_add_(0, tokens, gate_up.backward(grad_projected).float())
            if sums[0]:
                gate_up.add_lora_gradients(sums[0], inputs, grad_projected)
            if sums[1]:
                down.add_lora_gradients(sums[1], gated.mul_(weights), grad)

        pieces, projections = self._pieces(hidden.device)
        for piece in pieces:
            run(piece.rows, *projections(piece))
        return grad_hidden.to(hidden.dtype), grad_weights

    def _clamped(self, gate_up: torch.Tensor) -> torch.Tensor:
        if (limit := self._layer.swiglu_limit) is None:
            return gate_up
        clamped = gate_up.clamp(max=limit)
        clamped.chunk(2, dim=1)[1].clamp_(min=-limit)
        return clamped


@dataclass(frozen=True)
class _Pairs:
    """The pairs of a received token and one of this rank's experts, sorted by expert."""

    slots: torch.Tensor
    """The index of each pair in the flattened [received, top_k]."""
    tokens: torch.Tensor
    weights: torch.Tensor
    """The routing weights, [pairs, 1]."""
    top_k: int
