"""Frozen weights in bitsandbytes' int8 or nf4 format, which are quantized as they are read, or in their files' FP8.

A layer's quantized codes, followed by its fp32 scales, lie in one flat parameter whose bytes are viewed as the model's
dtype. So ZeRO-3 partitions, offloads and gathers it like any other weight, and a rank quantizes only its own range.
A fused tensor of experts has one such row for each expert.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from transformers import PreTrainedModel

from finetune.config.schema import Quantization
from finetune.distributed.zero.slices import full_shape
from finetune.errors import UserError, counted
from finetune.kernels.linear import Projection, linear
from finetune.models.fp8.files import Fp8Source, dequantized_on, packed_bytes
from finetune.models.fp8.layout import Fp8Layout
from finetune.models.weights import plain_name
from finetune.storage.tensors import TensorSource, TensorSpec, first_holding, scratch_tensor

NF4_BLOCK = 64
_OLDEST_BITSANDBYTES = "0.50"
_SCALE_BYTES = 4
_QUANTIZED_AT_ONCE = 1 << 20


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make a module seem not to be installed, which keeps a library from importing it as an optional dependency."""
    loaded = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if loaded:
            sys.modules[name] = loaded


@cache
def bitsandbytes() -> Any:
    """Import and return bitsandbytes, without the kernel that it would download from the hub and run on some CPUs."""
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    log.disabled = True
    try:
        with hide_module("kernels"):
            import bitsandbytes
    except ImportError as error:
        raise UserError(f"Quantizing needs bitsandbytes ({error}). Run: pip install bitsandbytes") from error
    finally:
        log.disabled = False
    if Version(bitsandbytes.__version__) < Version(_OLDEST_BITSANDBYTES):
        raise UserError(
            f"bitsandbytes {bitsandbytes.__version__} gives wrong results in nf4. "
            f"Run: pip install 'bitsandbytes>={_OLDEST_BITSANDBYTES}'"
        )
    return bitsandbytes


@dataclass(frozen=True)
class QuantLayout:
    """How a weight matrix of [rows, width] is stored once it is quantized: first its codes, and then its scales."""

    kind: Quantization
    rows: int
    width: int

    @property
    def is_possible(self) -> bool:
        """Whether the shape can be quantized.

        On the CPU, bitsandbytes' nf4 is silently wrong unless each row is whole blocks. In int8, the scales that follow
        the codes must be aligned.
        """
        return self.width % NF4_BLOCK == 0 if self.kind == "nf4" else self.rows * self.width % _SCALE_BYTES == 0

    @property
    def block(self) -> int:
        """The number of weights that share a scale."""
        return NF4_BLOCK if self.kind == "nf4" else self.width

    @property
    def code_bytes(self) -> int:
        """The size of the codes alone."""
        return self.rows * self.width // (2 if self.kind == "nf4" else 1)

    @property
    def nbytes(self) -> int:
        """The size of the codes and the scales together."""
        return self.code_bytes + self.rows * self.width // self.block * _SCALE_BYTES

    def dequantize(self, packed: torch.Tensor) -> torch.Tensor:
        """Map a layer's flat parameter to its matrix, [rows, width], or several to [experts, rows, width].

        The result has the dtype of `packed`.
        """
        if packed.ndim == 1:
            return self._dequantize(*self._split(packed), packed.dtype)
        codes, scales = packed.detach().view(torch.uint8).tensor_split([self.code_bytes], dim=1)
        # The copy of the scales is aligned, wherever they were.
        scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float32).flatten()
        stacked = replace(self, rows=len(packed) * self.rows)
        return stacked._dequantize(codes.reshape(-1, 1), scales, packed.dtype).view(-1, self.rows, self.width)

    def _dequantize(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.kind == "int8":
            return codes.view(torch.int8).view(self.rows, -1).to(dtype).mul_((scales / 127)[:, None])
        return bitsandbytes().functional.dequantize_4bit(codes, self._state(scales, dtype))

    def multiply(self, inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Map [..., width] to [..., rows], without gradients. On a GPU, nf4 does so without dequantizing the matrix."""
        if self.kind == "int8":
            return nn.functional.linear(inputs, self.dequantize(packed), bias)
        codes, scales = self._split(packed)
        return bitsandbytes().matmul_4bit(inputs, codes, self._state(scales, packed.dtype), bias=bias)

    def _split(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # A gathered weight may begin at any offset in the all-gather's buffer, but a view as fp32 must be aligned.
        is_aligned = packed.storage_offset() * packed.itemsize % _SCALE_BYTES == 0
        content = (packed.detach() if is_aligned else packed.detach().clone()).view(torch.uint8)
        return content[: self.code_bytes, None], content[self.code_bytes :].view(torch.float32)

    def _state(self, scales: torch.Tensor, dtype: torch.dtype) -> Any:
        shape = torch.Size((self.rows, self.width))
        return bitsandbytes().functional.QuantState(scales, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)

    def quantize(self, blocks: torch.Tensor) -> torch.Tensor:
        """Return the codes of fp32 weights, [blocks, block], as flat bytes."""
        if self.kind == "nf4":
            return bitsandbytes().functional.quantize_4bit(blocks, blocksize=NF4_BLOCK, quant_type="nf4")[0].view(-1)
        # This is bitsandbytes' arithmetic. Its own GPU operator takes only fp16, which cannot hold every weight.
        codes = (blocks * (127.0 / _scales(blocks)[:, None])).round_().nan_to_num_()
        return codes.to(torch.int8).view(-1).view(torch.uint8)


Layout = QuantLayout | Fp8Layout


def _scales(blocks: torch.Tensor) -> torch.Tensor:
    return blocks.abs().amax(dim=1)


class _Quantizer:
    """Computes any range of one layer's quantized bytes. It reads only the weights behind that range, each once."""

    def __init__(self, layout: QuantLayout, read: Callable[[int, int], torch.Tensor], device: torch.device) -> None:
        self._layout, self._read, self._device = layout, read, device
        # The scales lie after all the codes, so they are kept from when their weights were read. NaN means not yet.
        self._scales = scratch_tensor([layout.rows * layout.width // layout.block], torch.float32).fill_(torch.nan)

    def __call__(self, start: int, stop: int) -> torch.Tensor:
        layout, content, blocks = self._layout, scratch_tensor([stop - start], torch.uint8), len(self._scales)
        at_once = max(_QUANTIZED_AT_ONCE // layout.block, 1)
        for offset, size, make in (
            (0, layout.code_bytes // blocks, self._codes_of),
            (layout.code_bytes, _SCALE_BYTES, self._scales_of),
        ):
            first, last = max((start - offset) // size, 0), min(-(-(stop - offset) // size), blocks)
            for begin in range(first, last, at_once):
                made, place = make(begin, min(begin + at_once, last)), offset + begin * size - start
                content[max(place, 0) : place + len(made)] = made[max(-place, 0) : len(content) - place]
        return content

    def _codes_of(self, first: int, last: int) -> torch.Tensor:
        return self._layout.quantize(self._load(first, last)).cpu()

    def _scales_of(self, first: int, last: int) -> torch.Tensor:
        if len(unknown := self._scales[first:last].isnan().nonzero()):
            self._load(first + int(unknown[0]), first + int(unknown[-1]) + 1)
        return self._scales[first:last].view(torch.uint8)

    def _load(self, first: int, last: int) -> torch.Tensor:
        """Return blocks of weights in fp32 on the device, and note their scales. They travel in their stored dtype."""
        block = self._layout.block
        blocks = self._read(first * block, last * block).to(self._device).float().view(-1, block)
        self._scales[first:last] = _scales(blocks)
        return blocks


class QuantizedLinear(nn.Module):
    """A frozen linear layer whose `weight` is the flat parameter that `layout` describes."""

    def __init__(self, layout: Layout, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout, self.in_features, self.out_features = layout, layout.width, layout.rows
        self.weight = nn.Parameter(torch.empty(layout.nbytes // dtype.itemsize, dtype=dtype), requires_grad=False)
        self.bias = bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map [..., in_features] to [..., out_features]. The backward pass dequantizes the weight again."""
        if torch.is_grad_enabled():
            return linear(inputs, [Projection(self.out_features, self.weight, self.bias, self.layout.dequantize)])
        return self.layout.multiply(inputs, self.weight, self.bias)


@dataclass(frozen=True)
class QuantPlan:
    """Which of a model's frozen weights are quantized, and how."""

    linears: dict[str, Layout]
    """The layout of each such linear layer, by the layer's name."""
    experts: dict[str, Layout]
    """The layout of one expert's matrix, by the plain name of each such fused tensor."""
    notes: list[str]
    """Sentences that tell the user what `QuantLayout.is_possible` has ruled out."""

    @property
    def tensors(self) -> dict[str, Layout]:
        """Both kinds of layout, by the plain name of the tensor."""
        return {plain_name(f"{name}.weight"): layout for name, layout in self.linears.items()} | self.experts


Experts = Mapping[str, tuple[nn.Module, str]]
"""The module and the attribute of each fused tensor of experts, by its plain name."""


def plan_quantization(
    model: PreTrainedModel,
    kind: Quantization | None,
    skip: Callable[[str], bool],
    experts: Experts,
    fp8: Mapping[str, Fp8Layout],
) -> QuantPlan:
    """Choose the layouts of the frozen linear layers and, in nf4, of `experts`.

    `fp8` has the layouts of the tensors that stay in FP8 unless they are quantized to `kind`. Layers for whose name
    `skip` is true are plain. So is the LM head: it decides each token, and may be tied to the embedding.
    """
    head = getattr(model.get_output_embeddings(), "weight", None)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and not (layer.weight.requires_grad or layer.weight is head or skip(name))
    }
    linears = {name: QuantLayout(kind, each.out_features, each.in_features) for name, each in layers.items() if kind}
    fused = {
        name: QuantLayout("nf4", *full_shape(getattr(*place))[1:]) for name, place in experts.items() if kind == "nf4"
    }
    what, divisor = ("width", NF4_BLOCK) if kind == "nf4" else ("size", _SCALE_BYTES)
    possible, notes = [], []
    for wanted, noun in ((linears, "linear layer"), (fused, "routed-expert projection")):
        possible.append({name: layout for name, layout in wanted.items() if layout.is_possible})
        if left_out := len(wanted) - len(possible[-1]):
            notes.append(
                f"Not quantized, because their {what} does not divide by {divisor}: {counted(left_out, noun)}."
            )
    fp8_linears = {name: layout for name in layers if (layout := fp8.get(plain_name(f"{name}.weight")))}
    fp8_experts = {name: layout for name, layout in fp8.items() if not name.endswith(".weight")}
    return QuantPlan({**fp8_linears, **possible[0]}, {**fp8_experts, **possible[1]}, notes)


def quantize(model: nn.Module, plan: QuantPlan, experts: Experts, dtype: torch.dtype) -> None:
    """Replace the planned layers and tensors by quantized ones, still empty. `QuantizedWeights` has their values."""
    for name, layout in plan.linears.items():
        model.set_submodule(name, QuantizedLinear(layout, model.get_submodule(name).bias, dtype))  # type: ignore[arg-type]
    for name, layout in plan.experts.items():
        count = full_shape(getattr(*experts[name]))[0]
        setattr(*experts[name], nn.Parameter(torch.empty(count, layout.nbytes // dtype.itemsize, dtype=dtype), False))


class QuantizedWeights:
    """A `TensorSource` with the parameters of quantized weights, computed from the weights in `sources`."""

    def __init__(
        self,
        sources: list[TensorSource],
        layouts: Mapping[str, Layout],
        dtype: torch.dtype,
        device: torch.device,
        fp8: Fp8Source | None = None,
    ) -> None:
        """`layouts` are by the plain name of a tensor. `fp8` has the FP8 tensors of the base, the last of `sources`."""
        # A GPU does the work if there is one, because a CPU core would take minutes over a 9B model.
        self._worker = device if device.type == "cuda" else torch.device("cpu")
        self._sources, self.layouts, self._dtype, self._fp8 = sources, layouts, dtype, fp8
        self._current: dict[tuple[str, int], Callable[[int, int], torch.Tensor]] = {}
        self.specs = {
            name: TensorSpec(
                (*first_holding(sources, name).specs[name].shape[:-2], each.nbytes // dtype.itemsize), dtype
            )
            for name, each in layouts.items()
        }

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return the elements from `start` to `stop` of a flattened parameter."""
        size, values = self.layouts[name].nbytes, scratch_tensor([stop - start], self._dtype)
        start, stop = start * self._dtype.itemsize, stop * self._dtype.itemsize
        for offset in range(start - start % size, stop, size):
            first, last = max(start, offset), min(stop, offset + size)
            content = self._bytes_of(name, offset // size)(first - offset, last - offset)
            values.view(torch.uint8)[first - start : last - start] = content
        return values

    def matrix(self, name: str, index: int) -> torch.Tensor:
        """Return the row of one expert in a fused parameter. Any quantizing is done on the GPU if there is one."""
        if isinstance(layout := self.layouts[name], Fp8Layout):
            return self._bytes_of(name, index)(0, layout.nbytes).view(self._dtype)
        blocks = (
            self._reader(name, index)(0, layout.rows * layout.width).to(self._worker).float().view(-1, layout.block)
        )
        return torch.cat([layout.quantize(blocks), _scales(blocks).view(torch.uint8)]).view(self._dtype)

    def _bytes_of(self, name: str, index: int) -> Callable[[int, int], torch.Tensor]:
        """Return a function that gives a range of the bytes of the tensor's matrix at `index`."""
        if isinstance(layout := self.layouts[name], Fp8Layout):
            assert self._fp8
            return partial(packed_bytes, self._fp8, name, index)
        # A matrix is read in several consecutive ranges, so the latest one's quantizer is kept.
        if (name, index) not in self._current:
            self._current = {(name, index): _Quantizer(layout, self._reader(name, index), self._worker)}
        return self._current[name, index]

    def _reader(self, name: str, index: int) -> Callable[[int, int], torch.Tensor]:
        """Return a function that reads a range of the tensor's matrix at `index`, before it is quantized."""
        source, first = first_holding(self._sources, name), index * self.layouts[name].rows * self.layouts[name].width
        if self._fp8 and name in self._fp8.layouts and source is self._sources[-1]:
            return partial(dequantized_on, self._worker, self._fp8, name, index)
        return lambda start, stop: source.read(name, first + start, first + stop)
