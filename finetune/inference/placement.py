"""Choosing the device and the dtype for inference."""

import torch

from finetune.config.schema import Precision, Quantization
from finetune.distributed.cuda_support import gpu_problem
from finetune.distributed.hardware import host_memory, visible_gpus
from finetune.distributed.precision import DTYPES, choose_precision, has_bf16
from finetune.errors import UserError, brief
from finetune.inference.source import ModelSource
from finetune.models.build import Placement
from finetune.models.spec import ModelSpec

# On the CPU, `auto` gives up the speed of fp32 once the weights would take more of the machine than this.
_FP32_SHARE = 0.6


def place(
    source: ModelSource, spec: ModelSpec, device: str, dtype: str, quantize: Quantization | None, ranks: int
) -> Placement:
    """Resolve `auto`, and check that the model can be split over that many tensor-parallel ranks."""
    if dtype != "auto" and dtype not in DTYPES:
        raise UserError(f"dtype is {brief(dtype)}. Use auto, bf16, fp16 or fp32.")
    if quantize not in (None, "int8", "nf4"):
        raise UserError(f"quantize is {brief(quantize)}. Use int8 or nf4.")
    chosen = _device(device, ranks)
    allowed: list[Precision] = [name for name in DTYPES if dtype in ("auto", name)]
    elements = sum(p.numel() for name, p in spec.base.named_parameters() if not spec.frozen_modules.holds(name))
    is_quantized = quantize or (spec.fp8_scheme and not spec.tuning.full)
    if dtype == "auto" and chosen.type == "cpu" and not is_quantized and 4 * elements > _FP32_SHARE * host_memory():
        allowed.remove("fp32")
    precision = choose_precision(allowed, spec.stated_dtype, chosen, has_bf16(chosen))
    placement = Placement(
        chosen,
        DTYPES[precision],
        quantize,
        source.data.feature_cache_gib,
        tensor_parallel_size=ranks,
        quantize_experts=source.model.quantize_experts and spec.has_experts_for(quantize),
    )
    if ranks != 1:
        placement.splitter(spec.family).check(spec.base)
    return placement


def _device(name: str, ranks: int) -> torch.device:
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if visible_gpus() else "mps" if has_mps and ranks == 1 else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu" or (name == "mps" and has_mps and ranks == 1):
        return torch.device(name)
    if kind == "cuda" and (not number or (number.isdecimal() and ranks == 1)):
        if int(number or 0) + ranks <= (gpus := torch.cuda.device_count()):
            if problem := gpu_problem(range(int(number or 0), int(number or 0) + ranks)):
                raise UserError(f"{' '.join(problem)} Until then, --device cpu works.")
            return torch.device(kind, int(number or 0))
        if gpus and ranks > 1:
            raise UserError(f"--tensor-parallel is {ranks}, but only {gpus} GPUs are visible. Each rank needs its own.")
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["cpu", "cuda"] if gpu_names else ["cpu"]
    if ranks == 1:
        usable += [*gpu_names, "mps"] if has_mps else gpu_names
    raise UserError(f"--device is {brief(name)}. What works here is {', '.join(usable)}.")
