"""Check this machine and its libraries, and say how to fix each problem."""

import argparse
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from finetune import __version__
from finetune.distributed.cuda_support import gpu_problem
from finetune.distributed.hardware import GIB, gib, host_memory, is_slow_on_cpu, usable_cores

_IMPORTED = ("torch", "deepspeed", "transformers", "peft", "datasets")
_SLOWER = "Until then training is slower: it has neither DeepSpeed's CPU Adam nor fused GPU kernels."
# The files of a 9B model take about this much, and so do its offloaded weights.
_MODEL_BYTES = 20 * GIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `finetune doctor` to its parser."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Print the findings. The exit status is 1 if one of them makes training impossible, and otherwise 0."""
    from finetune.console import plain_console, printable
    from finetune.data.cache import cache_folder

    with redirect_stdout(sys.stderr):
        findings = list(check_machine(cache_folder()))
    can_train = not any(finding.fatal for finding in findings)
    if arguments.json:
        print(json.dumps({"can_train": can_train, "checks": list(map(asdict, findings))}))
    else:
        plain_console(sys.stdout).print(printable("\n".join(map(str, findings))))
    return int(not can_train)


@dataclass(frozen=True)
class Finding:
    """The result of one check: its subject, what was found, and how to fix it."""

    subject: str
    found: str
    fix: str | None = None
    """This is None if nothing is wrong."""
    fatal: bool = False
    """This is true if training cannot work until the problem is fixed."""

    def __str__(self) -> str:
        verdict = "error" if self.fatal else "warning" if self.fix else "ok"
        return f"{verdict:<8}{self.subject:<14}{self.found}" + (f"\n{'':<22}{self.fix}" if self.fix else "")


def check_machine(cache: Path) -> Iterator[Finding]:
    """Check the libraries, the devices, the compiler, the memory, and the disks of the working folder and `cache`."""
    yield Finding("glm-finetune", f"{__version__}, on Python {platform.python_version()} and {platform.platform()}")
    yield from (libraries := list(_libraries()))
    if not any(finding.fatal and finding.subject == "torch" for finding in libraries):
        yield from _devices()
    compiler = os.environ.get("CXX", "c++")
    yield _compiler(compiler)
    if _output(compiler, "-fsyntax-only", "-xc++", "-", stdin="#include <libaio.h>") is None:
        fix = "Only NVMe offload needs it. Install a compiler and libaio-dev (libaio-devel on Red Hat)."
        yield Finding("async I/O", "libaio.h cannot be included", fix)
    else:
        yield Finding("async I/O", "libaio.h is installed")
    total, free = host_memory(), min(psutil.virtual_memory().available, host_memory())
    fix = "Other programs are using most of the memory. Stop them: `finetune plan` assumes that all of it is free."
    yield Finding("memory", f"{gib(free)} free of {gib(total)}", fix if free < total / 2 else None)
    yield _disk(Path.cwd(), "set output.dir to a folder")
    yield _disk(cache, "set FINETUNE_CACHE to a folder")


def _libraries() -> Iterator[Finding]:
    """Check that each dependency is installed in a supported version, and that the main ones can be imported."""
    try:
        wanted = [Requirement(line) for line in requires("glm-finetune") or ()]
    except PackageNotFoundError:
        # A clone that was never installed has no metadata.
        wanted = [Requirement(name) for name in _IMPORTED]
    for requirement in (each for each in wanted if not each.marker or each.marker.evaluate({"extra": ""})):
        name, fix = requirement.name, f"Run: pip install '{requirement}'"
        try:
            found = version(name)
            if name in _IMPORTED:
                importlib.import_module(name)
        except PackageNotFoundError:
            yield Finding(name, "is not installed", fix, fatal=True)
        except Exception as error:
            fix = fix.replace("install", "install --force-reinstall")
            yield Finding(name, f"does not import: {type(error).__name__}: {error}", fix, fatal=True)
        else:
            if not requirement.specifier.contains(found, prereleases=True):
                yield Finding(name, f"{found} is not a supported version", fix)
            elif name in _IMPORTED:
                yield Finding(name, found)


def _devices() -> Iterator[Finding]:
    """Check that torch can use the GPUs, and whether they, or else the CPU, support bf16."""
    import torch

    indices = range(torch.cuda.device_count())
    if problem := gpu_problem(indices):
        # If any GPU works, the user can still train, by choosing it with CUDA_VISIBLE_DEVICES.
        yield Finding("devices", *problem, fatal=all(gpu_problem([index]) for index in indices))
    elif not torch.cuda.is_available():
        fix = "Training runs on the CPU, which suits only small models. Larger ones need an NVIDIA GPU."
        if _output("nvidia-smi", "-L"):
            built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
            fix = f"Check CUDA_VISIBLE_DEVICES, or install torch for the CUDA in nvidia-smi. Yours is for {built}."
        yield Finding("devices", f"no GPU that torch can use, {usable_cores()} CPU cores", fix)
        speed = "is slow on this CPU, so model.dtype=auto uses fp32" if is_slow_on_cpu("bf16") else "works on this CPU"
        yield Finding("bf16", speed)
        yield Finding("CUDA", "not needed without a GPU")
    else:
        gpus = [torch.cuda.get_device_properties(index) for index in indices]
        yield Finding("devices", ", ".join(f"{gpu.name} ({gib(gpu.total_memory)})" for gpu in gpus))
        fix_bf16 = None if all(gpu.major >= 8 for gpu in gpus) else "Leave model.dtype at auto, which then uses fp16."
        yield Finding("bf16", "is not supported by every GPU" if fix_bf16 else "works on every GPU", fix_bf16)
        yield Finding("CUDA", f"{torch.version.cuda} comes with torch, so no CUDA toolkit is needed")


def _compiler(compiler: str) -> Finding:
    """Check for the C++ compiler and the Python headers, which DeepSpeed's extensions and Triton need."""
    if not (found := _output(compiler, "--version")):
        return Finding("compiler", f"{compiler} does not run", f"Install g++, or set CXX. {_SLOWER}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Finding("compiler", "Python.h is missing", f"Install python3-dev. {_SLOWER}")
    return Finding("compiler", found.splitlines()[0])


def _disk(folder: Path, remedy: str) -> Finding:
    """Check that a folder, which need not exist yet, is writable and has room for a model."""
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("disk", f"{folder} cannot be written", f"Change its permissions, or {remedy} that is writable.")
    free = shutil.disk_usage(existing).free
    fix = f"Free some space, or {remedy} on another disk." if free < _MODEL_BYTES else None
    return Finding("disk", f"{gib(free)} free for {folder}", fix)


def _output(*command: str, stdin: str = "") -> str | None:
    """Run a command and return its output, or None if it fails in any way."""
    try:
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
