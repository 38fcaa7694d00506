"""Grouped matrix products: a few experts' linear layers with their LoRA adapters, on rows that are sorted by expert.

The host knows how many rows each expert has, so nothing here waits for the GPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import torch

from finetune.distributed.transfers import to_device

# torch's grouped product has a kernel for bf16 on these generations of GPU. Elsewhere it waits to read its offsets.
_GROUPED_KERNEL = (9, 10)
_GROUPED_ALIGNMENT = 8


@dataclass
class Piece:
    """A few experts that are run together, and their rows, which begin at `start` among all the sorted rows."""

    start: int
    experts: list[int]
    sizes: list[int]
    """The number of rows for each of `experts`."""
    device: torch.device

    @property
    def rows(self) -> slice:
        """The piece's place among all the sorted rows."""
        return slice(self.start, self.start + sum(self.sizes))

    @cached_property
    def ends(self) -> torch.Tensor:
        """The row at which each expert ends, [experts], on the device."""
        return to_device(torch.tensor(list(accumulate(self.sizes)), dtype=torch.int32), self.device)

    @cached_property
    def membership(self) -> torch.Tensor:
        """Whether each row belongs to each expert, [rows, experts, 1]."""
        owners = torch.bucketize(torch.arange(sum(self.sizes), device=self.device), self.ends, right=True)
        return owners[:, None, None] == torch.arange(len(self.experts), device=self.device)[:, None]


def cut_into_pieces(
    counts: dict[int, int], max_experts: int, max_rows: int, device: torch.device, *, skips_unused: bool
) -> list[Piece]:
    """Cover the rows of each expert in `counts`, in order, with pieces of a bounded size.

    An expert is in several pieces only if it has more than `max_rows` by itself. Without `skips_unused`, a piece's
    experts are consecutive, so that their weights are a view, and some of them may have no row.
    """
    pieces: list[Piece] = []
    for expert, count in counts.items():
        for done in range(0, count, max_rows):
            size, last = min(count - done, max_rows), pieces[-1] if pieces else None
            unused = [] if skips_unused or not last else list(range(last.experts[-1] + 1, expert))
            if last and sum(last.sizes) + size <= max_rows and len(last.experts) + len(unused) < max_experts:
                last.experts += [*unused, expert]
                last.sizes += [*[0] * len(unused), size]
            else:
                pieces.append(Piece(last.rows.stop if last else 0, [expert], [size], device))
    return pieces


def _runs(experts: Sequence[int]) -> Iterator[slice]:
    """Yield the runs of consecutive numbers."""
    for _, pairs in groupby(enumerate(experts), key=lambda pair: pair[1] - pair[0]):
        run = [expert for _, expert in pairs]
        yield slice(run[0], run[-1] + 1)


def take(stacked: torch.Tensor, experts: Sequence[int]) -> torch.Tensor:
    """Return `stacked[experts]` with no index on the device. It is a view if the experts are consecutive."""
    parts = [stacked[run] for run in _runs(experts)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def has_grouped_kernel(rows: torch.Tensor, matrices: torch.Tensor) -> bool:
    """Tell whether torch can compute this grouped product in one launch."""
    if not (rows.is_cuda and rows.dtype == torch.bfloat16):
        return False
    is_aligned = not any(size % _GROUPED_ALIGNMENT for size in (*matrices.shape[1:], matrices.storage_offset()))
    return is_aligned and torch.cuda.get_device_capability(rows.device)[0] in _GROUPED_KERNEL


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, piece: Piece) -> torch.Tensor:
    """Multiply each of `rows`, [rows, m], by its expert's matrix in `matrices`, [experts, m, n]."""
    if has_grouped_kernel(rows, matrices):
        return torch.nn.functional.grouped_mm(rows, matrices, offs=piece.ends)
    result = rows.new_empty(len(rows), matrices.shape[2])
    for own, matrix, out in zip(rows.split(piece.sizes), matrices, result.split(piece.sizes), strict=True):
        if len(own):
            torch.mm(own, matrix, out=out)
    return result


@dataclass(frozen=True)
class StackedLora:
    """The LoRA matrices of one projection of all experts, in peft's layout."""

    a: torch.Tensor
    """This is [experts * rank, in_features], with each expert's rows together."""
    b: torch.Tensor
    """This is [out_features, rank * experts], with the experts' columns interleaved."""
    rank: int
    scale: float

    def by_expert(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return views of A as [experts, rank, in_features], and of B as [experts, rank, out_features]."""
        return self.a.unflatten(0, (-1, self.rank)), self.b.unflatten(1, (self.rank, -1)).permute(2, 1, 0)


class LoraGradients:
    """The gradients of a `StackedLora`, to which each piece adds. Those of other ranks' experts stay zero."""

    def __init__(self, lora: StackedLora) -> None:
        self._sums = [each.new_zeros(each.shape) for each in lora.by_expert()]

    def add(self, experts: Sequence[int], grad_a: torch.Tensor, grad_b: torch.Tensor) -> None:
        """Add the gradients of some experts, each [len(experts) * rank, features]."""
        runs = list(_runs(experts))
        for total, grad in zip(self._sums, (grad_a, grad_b), strict=True):
            parts = grad.unflatten(0, (len(experts), -1)).split([run.stop - run.start for run in runs])
            for run, part in zip(runs, parts, strict=True):
                total[run].add_(part)

    def stacked(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the gradients of A and B, in peft's layout."""
        return self._sums[0].flatten(0, 1), self._sums[1].permute(2, 1, 0).flatten(1).contiguous()


class GroupedLinear:
    """One projection of a piece's experts. Autograd does not record it, so it has its own backward methods.

    The adapters are one grouped product too. Every row goes through the A matrices of all the piece's experts, and a
    mask keeps only its own expert's `rank` columns. Products so thin cost the time of reading their rows, whatever the
    number of columns, and they work for any rank and dtype.
    """

    def __init__(
        self, piece: Piece, matrices: torch.Tensor, lora: StackedLora | None, dropout: float, random: torch.Generator
    ) -> None:
        """`matrices` is [experts, out_features, in_features]. `random` draws the dropout mask."""
        self._piece, self._matrices, self._is_adapted = piece, matrices, lora is not None
        self._kept: torch.Tensor | None = None
        if lora:
            self._a, self._b = (take(each, piece.experts).flatten(0, 1) for each in lora.by_expert())
            self._scale = lora.scale / (1 - dropout)
            if dropout:
                mask = torch.empty(sum(piece.sizes), matrices.shape[2], dtype=torch.bool, device=piece.device)
                self._kept = mask.bernoulli_(1 - dropout, generator=random)
        self._low_rank: torch.Tensor | None = None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map [rows, in_features] to [rows, out_features]."""
        outputs = grouped_product(inputs, self._matrices.mT, self._piece)
        if self._is_adapted:
            self._low_rank = self._own_columns(self._dropped(inputs) @ self._a.T)
            outputs.addmm_(self._low_rank, self._b, alpha=self._scale)
        return outputs

    def backward(self, grad_outputs: torch.Tensor) -> torch.Tensor:
        """Map the gradient of the outputs, [rows, out_features], to that of the inputs, [rows, in_features]."""
        grad_inputs = grouped_product(grad_outputs, self._matrices, self._piece)
        if self._is_adapted:
            self._grad_low_rank = self._own_columns(grad_outputs @ self._b.T).mul_(self._scale)
            if self._kept is None:
                grad_inputs.addmm_(self._grad_low_rank, self._a)
            else:
                grad_inputs.addcmul_(self._grad_low_rank @ self._a, self._kept)
        return grad_inputs

    def add_lora_gradients(self, sums: LoraGradients, inputs: torch.Tensor, grad_outputs: torch.Tensor) -> None:
        """Add this piece's gradients of A and B to `sums`. Call `backward` first. `forward` is optional."""
        dropped = self._dropped(inputs)
        low_rank = self._own_columns(dropped @ self._a.T) if self._low_rank is None else self._low_rank
        sums.add(self._piece.experts, self._grad_low_rank.T @ dropped, (low_rank.T @ grad_outputs).mul_(self._scale))

    def _dropped(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs if self._kept is None else inputs * self._kept

    def _own_columns(self, low_rank: torch.Tensor) -> torch.Tensor:
        """In [rows, experts * rank], zero the columns of the experts that a row does not belong to."""
        if len(self._piece.experts) > 1:
            low_rank.unflatten(1, (len(self._piece.experts), -1)).mul_(self._piece.membership)
        return low_rank
