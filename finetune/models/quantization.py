"""Frozen linear layers in bitsandbytes' int8 or nf4 format, which are quantized as their weights are read.

A layer's quantized codes, followed by its fp32 scales, lie in one flat parameter whose bytes are viewed as the model's
dtype. So ZeRO-3 partitions, offloads and gathers it like any other weight, and a rank quantizes only its own range.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from transformers import PreTrainedModel

from finetune.config.schema import Quantization
from finetune.errors import UserError, counted
from finetune.kernels.linear import Projection, linear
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
        """Return the matrix, [rows, width], in the dtype of `packed`, which is the layer's flat parameter."""
        codes, scales = self._split(packed)
        if self.kind == "int8":
            return codes.view(torch.int8).view(self.rows, -1).to(packed.dtype).mul_((scales / 127)[:, None])
        return bitsandbytes().functional.dequantize_4bit(codes, self._state(scales, packed.dtype))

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

    def __init__(self, layout: QuantLayout, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout, self.in_features, self.out_features = layout, layout.width, layout.rows
        self.weight = nn.Parameter(torch.empty(layout.nbytes // dtype.itemsize, dtype=dtype), requires_grad=False)
        self.bias = bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map [..., in_features] to [..., out_features]. The backward pass dequantizes the weight again."""
        if torch.is_grad_enabled():
            return linear(inputs, [Projection(self.out_features, self.weight, self.bias, self.layout.dequantize)])
        return self.layout.multiply(inputs, self.weight, self.bias)


def plan_quantization(
    model: PreTrainedModel, kind: Quantization | None, skip: Callable[[str], bool]
) -> tuple[dict[str, QuantLayout], int]:
    """Return the layout of each frozen linear layer by name, and the number of others whose shape rules one out.

    Layers for whose name `skip` is true stay as they are. So does the LM head: it decides each token, and may be tied
    to the embedding.
    """
    head = getattr(model.get_output_embeddings(), "weight", None)
    wanted = {
        name: QuantLayout(kind, layer.out_features, layer.in_features)
        for name, layer in model.named_modules()
        if kind and type(layer) is nn.Linear and not (layer.weight.requires_grad or layer.weight is head or skip(name))
    }
    possible = {name: layout for name, layout in wanted.items() if layout.is_possible}
    return possible, len(wanted) - len(possible)


def not_quantized_note(kind: Quantization | None, layers: int) -> str:
    """Return the sentence that tells the user how many layers `QuantLayout.is_possible` has ruled out."""
    what, divisor = ("width", NF4_BLOCK) if kind == "nf4" else ("size", _SCALE_BYTES)
    return f"Not quantized, because their {what} does not divide by {divisor}: {counted(layers, 'linear layer')}."


def quantize(model: nn.Module, layouts: dict[str, QuantLayout], dtype: torch.dtype) -> None:
    """Replace the named layers by `QuantizedLinear` layers, still empty. `QuantizedWeights` has their values."""
    for name, layout in layouts.items():
        model.set_submodule(name, QuantizedLinear(layout, model.get_submodule(name).bias, dtype))  # type: ignore[arg-type]


class QuantizedWeights:
    """A `TensorSource` with the flat parameters of quantized layers, computed from the weights in `sources`."""

    def __init__(
        self, sources: list[TensorSource], layouts: dict[str, QuantLayout], dtype: torch.dtype, device: torch.device
    ) -> None:
        # A GPU does the work if there is one, because a CPU core would take minutes over a 9B model.
        self._worker = device if device.type == "cuda" else torch.device("cpu")
        self._sources, self._dtype = sources, dtype
        self._current: dict[str, _Quantizer] = {}
        self._layouts = {plain_name(f"{name}.weight"): layout for name, layout in layouts.items()}
        self.specs = {name: TensorSpec((each.nbytes // dtype.itemsize,), dtype) for name, each in self._layouts.items()}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return the elements from `start` to `stop` of a layer's flat parameter."""
        # A layer is read in several consecutive ranges, so the latest layer's quantizer is kept.
        if name not in self._current:
            read = partial(first_holding(self._sources, name).read, name)
            self._current = {name: _Quantizer(self._layouts[name], read, self._worker)}
        return self._current[name](start * self._dtype.itemsize, stop * self._dtype.itemsize).view(self._dtype)
