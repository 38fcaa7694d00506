"""The forward pass of a pre-norm decoder block, fused, and in tiles for long sequences.

All of a block but attention itself works on each token alone. So in tiles, nothing grows with the length but the
block's input and output, and attention's queries, keys, values and result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from finetune.kernels.tiling import in_tiles
from finetune.models.family import AttentionStages, BlockParts, Forward


@dataclass(frozen=True)
class DecoderBlock:
    """A block in which each norm shares a kernel with a residual add, in the forward or the backward pass."""

    module: nn.Module
    norms: Sequence[Forward]
    """Each takes a branch's output and the residual stream, and returns their sum normalized, and the sum itself."""
    attention: AttentionStages
    parts: BlockParts
    tiles_mlp: bool
    """This is false for experts that each tile would stream in again, or whose ranks have other numbers of tiles."""

    def forward(self, hidden_states: torch.Tensor, **inputs: Any) -> Any:
        """Map [batch, tokens, hidden_size] to the same shape, and return it in the form that the decoder expects."""
        hidden, residual = self.norms[0](hidden_states, None)
        stages = self.attention.given(inputs)
        attended, carried = stages.attend(stages.project(hidden, *stages.tables(inputs)), inputs)
        return self.parts.result(self._mlp(*self._mix(attended, residual)), carried)

    def forward_in_tiles(self, hidden_states: torch.Tensor, **inputs: Any) -> Any:
        """Do what `forward` does on `hidden_size` tokens at a time, whose activations are about as large as weights."""
        size, weights = hidden_states.shape[2], _trained_tensors(self.module)
        stages = self.attention.given(inputs)

        def project(_place: slice, hidden: torch.Tensor, *tables: torch.Tensor) -> Sequence[torch.Tensor]:
            return stages.project(self.norms[0](hidden, None)[0], *tables)

        def finish(_place: slice, attended: torch.Tensor, residual: torch.Tensor) -> Sequence[torch.Tensor]:
            mixed = self._mix(attended, residual)
            return [self._mlp(*mixed)] if self.tiles_mlp else mixed

        inputs["sequences"] = inputs["sequences"]._replace(few_heads=True)
        projected = in_tiles(project, [hidden_states, *stages.tables(inputs)], size, weights=weights)
        attended, carried = stages.attend(projected, inputs)
        del projected
        finished = in_tiles(finish, [attended, hidden_states], size, weights=weights)
        return self.parts.result(finished[0] if self.tiles_mlp else self._mlp(*finished), carried)

    def _mix(self, attended: torch.Tensor, residual: torch.Tensor) -> Sequence[torch.Tensor]:
        """Add attention's branch to the residual stream. Return the MLP's input, and the stream."""
        return self.norms[1](self.parts.after_attention(self.attention.output(attended.flatten(2))), residual)

    def _mlp(self, hidden: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return residual + self.parts.mlp(hidden)


def _trained_tensors(block: nn.Module) -> list[torch.Tensor]:
    """Flat adapters are plain attributes of their modules, and no parameters."""
    found = (each for module in block.modules() for each in (*module._parameters.values(), *vars(module).values()))
    return [each for each in found if isinstance(each, torch.Tensor) and each.requires_grad]
