"""The FP8 tensors in a model's files, read either as plain weights or as the codes and scales that they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch

from finetune.errors import UserError, listing
from finetune.models.fp8.layout import FP8, Fp8Layout, decode, scale_blocks
from finetune.models.fp8.scheme import Fp8Scheme
from finetune.storage.tensors import TensorSource, TensorSpec, read_whole, scratch_tensor

_WEIGHT_SCALES = (".weight_scale_inv", ".weight_scale")
# Servers that quantize activations or the KV cache use these. We quantize neither.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale")
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_DECODED_AT_ONCE = 1 << 18


class Dequantized:
    """A `TensorSource` with a model's stored tensors, in which FP8 weights are in fp32 and scales are left out.

    Making one checks that each FP8 weight has its scales. For a model with no FP8, it changes nothing.
    """

    def __init__(self, stored: TensorSource, scheme: Fp8Scheme | None, folder: Path) -> None:
        self._stored, self.scheme = stored, scheme
        narrow = {name: spec for name, spec in stored.specs.items() if _is_8_bit_float(spec.dtype)}
        if narrow and not scheme:
            raise UserError(
                f"{folder} has weights in FP8, such as {next(iter(narrow))}, but its config.json has no "
                "quantization_config to say how they are scaled. Copy that file again from the model's repository."
            )
        self.scale_of = {name: name + scheme.scale_suffix for name in narrow} if scheme else {}
        """The name of the scales of each FP8 weight."""
        if scheme and (problems := list(self._problems(scheme))):
            raise UserError(
                f"The FP8 weights in {folder} do not match the quantization_config in its config.json:\n"
                f"{listing(problems)}\nDownload or copy the model again, with the config that belongs to it."
            )
        self.layouts = {name: scheme.layout(*spec.shape) for name, spec in narrow.items()} if scheme else {}
        self.specs = {
            name: TensorSpec(spec.shape, torch.float32) if name in narrow else spec
            for name, spec in stored.specs.items()
            if not (scheme and name.endswith(_WEIGHT_SCALES + _ACTIVATION_SCALES))
        }

    def _problems(self, scheme: Fp8Scheme) -> Iterator[str]:
        specs, expected = self._stored.specs, set(self.scale_of.values())
        for name, scale in self.scale_of.items():
            if specs[name].dtype != FP8:
                yield f"{name} is in {_dtype_name(specs[name])}, not in float8_e4m3fn"
            elif len(specs[name].shape) != 2 or not name.endswith(".weight"):
                yield f"{name} is in FP8, but is not the weight matrix of one layer or one expert"
            elif scale not in specs:
                yield f"{scale} is missing"
            elif specs[scale].shape != (grid := scheme.layout(*specs[name].shape).grid[1:]):
                yield f"{scale} has the shape {list(specs[scale].shape)}, not {list(grid)}"
            elif specs[scale].dtype not in _SCALE_DTYPES:
                yield f"{scale} is in {_dtype_name(specs[scale])}, not in 32 or 16 bits of floating point"
        for name in specs:
            if name.endswith(_WEIGHT_SCALES) and name not in expected:
                weight = f"{name.rpartition('.')[0]}.weight"
                if weight in self.scale_of:
                    yield f"{name} is a scale of another scheme"
                else:
                    fault = f"is in {_dtype_name(specs[weight])}, not in FP8" if weight in specs else "is missing"
                    yield f"{name} is a scale, but {weight} {fault}"

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return the elements from `start` to `stop` of a flattened tensor."""
        if not (layout := self.layouts.get(name)):
            return self._stored.read(name, start, stop)
        (height, breadth), width = layout.block, layout.width
        first, last = start // width, -(-stop // width)
        codes, values = (
            self.codes(name, first * width, last * width),
            scratch_tensor([last - first, width], torch.float32),
        )
        for piece, target in zip(codes.split(_DECODED_AT_ONCE), values.view(-1).split(_DECODED_AT_ONCE), strict=True):
            target.copy_(decode(piece, torch.float32))
        scale_blocks(values, self.scales(name)[torch.arange(first, last) // height], (1, breadth))
        return values.view(-1)[start - first * width :][: stop - start]

    def codes(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return a range of the flattened codes of an FP8 weight, as bytes."""
        return self._stored.read(name, start, stop).view(torch.uint8)

    def scales(self, name: str) -> torch.Tensor:
        """Return the scales of an FP8 weight in fp32, [block rows, block columns]."""
        return read_whole(self._stored, self.scale_of[name]).float()


def _is_8_bit_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _dtype_name(spec: TensorSpec) -> str:
    return str(spec.dtype).removeprefix("torch.")


class Fp8Source(TensorSource, Protocol):
    """A `TensorSource` with the codes of FP8 weights as bytes, under the model's names, which also has their scales."""

    @property
    def layouts(self) -> Mapping[str, Fp8Layout]:
        """The layout of each weight. For fused experts, it is that of one expert's matrix."""

    def scales(self, name: str, index: int) -> torch.Tensor:
        """Return the fp32 scales of the tensor's matrix at `index`, in the shape of its layout's `grid`."""


class Fp8Weights:
    """The `Fp8Source` of a whole model."""

    def __init__(
        self,
        files: Dequantized,
        specs: Mapping[str, TensorSpec],
        stored_names: Mapping[str, Sequence[str]],
        view: Callable[[str, int, int], torch.Tensor],
    ) -> None:
        """`specs` has the model's tensors, and `stored_names` the stored ones that make up each. `view` maps those."""
        self._files, self._view = files, view
        self._keys = {name: keys for name, keys in stored_names.items() if all(key in files.layouts for key in keys)}
        self.specs = {name: TensorSpec(specs[name].shape, torch.uint8) for name in self._keys}
        self.layouts: dict[str, Fp8Layout] = {}
        for name, keys in self._keys.items():
            (rows, width), part = specs[name].shape[-2:], files.layouts[keys[0]]
            self.layouts[name] = Fp8Layout(rows, width, part.block, parts=rows // part.rows)

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return the codes from `start` to `stop` of a flattened tensor, which may span several stored ones."""
        keys, codes = self._keys[name], scratch_tensor([stop - start], torch.uint8)
        size = self.specs[name].numel // len(keys)
        for offset in range(start - start % size, stop, size):
            first, last = max(start, offset), min(stop, offset + size)
            codes[first - start : last - start] = self._files.codes(keys[offset // size], first - offset, last - offset)
        return codes

    def scales(self, name: str, index: int) -> torch.Tensor:
        """Return the fp32 scales of the tensor's matrix at `index`, in the shape of its layout's `grid`."""
        return torch.stack([self._files.scales(key) for key in self._parts(name, index)])

    def segments(self, name: str, index: int) -> list[torch.Tensor]:
        """Return the flat bytes that, end to end, are that matrix in its layout. The codes are memory-mapped."""
        layout = self.layouts[name]
        codes = [self._view(key, 0, layout.code_bytes // layout.parts) for key in self._parts(name, index)]
        return [*(each.view(torch.uint8) for each in codes), layout.after_codes(self.scales(name, index))]

    def _parts(self, name: str, index: int) -> Sequence[str]:
        parts = self.layouts[name].parts
        return self._keys[name][index * parts : (index + 1) * parts]


def packed_bytes(source: Fp8Source, name: str, index: int, start: int, stop: int) -> torch.Tensor:
    """Return the bytes from `start` to `stop` of the tensor's matrix at `index`, as its layout arranges them."""
    layout, content = source.layouts[name], scratch_tensor([stop - start], torch.uint8)
    size = layout.code_bytes
    middle = min(max(size, start), stop)
    if start < middle:
        content[: middle - start] = source.read(name, index * size + start, index * size + middle)
    if middle < stop:
        content[middle - start :] = layout.after_codes(source.scales(name, index))[middle - size : stop - size]
    return content


def dequantized_on(
    device: torch.device, source: Fp8Source, name: str, index: int, start: int, stop: int
) -> torch.Tensor:
    """Return a range of the tensor's flattened matrix at `index` in fp32. It travels to `device` in FP8."""
    layout = source.layouts[name]
    (height, breadth), width, offset = layout.block, layout.width, index * layout.code_bytes
    first, last = start // width, -(-stop // width)
    codes = source.read(name, offset + first * width, offset + last * width).view(-1, width)
    rows, part = torch.arange(first, last), layout.rows // layout.parts
    scales = source.scales(name, index)[rows // part, rows % part // height]
    values = scale_blocks(decode(codes.to(device), torch.float32), scales.to(device), (1, breadth))
    return values.view(-1)[start - first * width :][: stop - start]
