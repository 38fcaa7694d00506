"""Checks whether the installed build of torch can run on this machine's GPUs, and names a build that can."""

import os
import re
from collections.abc import Iterable

from finetune.errors import UserError

# The last releases that were built for CUDA 12.6 are those of torch 2.14.
_FOR_OLDER = "torch 2.11 to 2.14 built for CUDA 12.6 (`cu126`)"
_HOW = "pytorch.org/get-started gives the pip command for each build."


def require_usable_gpus(indices: Iterable[int]) -> None:
    """Raise an error that names the right build of torch if this one cannot run on these GPUs. CPU ranks pass."""
    if os.environ.get("DS_ACCELERATOR") != "cpu" and (problem := gpu_problem(indices)):
        raise UserError(" ".join(problem))


def gpu_problem(indices: Iterable[int]) -> tuple[str, str] | None:
    """Return why torch cannot use one of these GPUs and how to fix it, or None. An index with no GPU is ignored."""
    import torch

    # This count comes from NVML, which answers even when CUDA cannot start.
    if not (torch.version.cuda and (gpus := torch.cuda.device_count())):
        return None
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if not (found := re.search(r"too old \(found version (\d+)", str(error))):
            return f"CUDA does not start: {str(error).splitlines()[0]}", "Check that `nvidia-smi` works."
        major, minor = divmod(int(found[1]) // 10, 100)
        or_else = f", or install {_FOR_OLDER}. {_HOW}" if major == 12 else "."
        return f"The NVIDIA driver supports CUDA {major}.{minor}, too old for {build}.", f"Update the driver{or_else}"
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    built_for = [(kind, divmod(int(number), 10)) for kind, number in targets]
    for index in (index for index in indices if index < gpus):
        capability = torch.cuda.get_device_capability(index)
        # Machine code ("sm") runs only within its major version. PTX ("compute") runs on any later GPU.
        if not any(arch <= capability and (kind == "compute" or arch[0] == capability[0]) for kind, arch in built_for):
            name = torch.cuda.get_device_name(index)
            gpu = f"GPU {index} ({name}, compute capability {capability[0]}.{capability[1]})"
            wanted = _FOR_OLDER if capability < (10, 0) else "a torch built for CUDA 13 (`cu130` or later)"
            return f"{gpu} cannot run {build}.", f"Install {wanted}. {_HOW}"
    return None
