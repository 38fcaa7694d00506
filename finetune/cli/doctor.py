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
from typing import Any

import psutil
from packaging.requirements import Requirement

from finetune import __version__
from finetune.distributed.cuda_support import gpu_problem
from finetune.distributed.hardware import GIB, gib, host_memory, is_slow_on_cpu, usable_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from finetune.console import plain_console, printable
    from finetune.data.cache import cache_folder

    with redirect_stdout(sys.stderr):
        findings = list(check_machine(cache_folder()))
    can_train = not any(finding.fatal for finding in findings)
    if arguments.json:
        print(json.dumps({"can_train": can_train, "checks": list(map(asdict, findings))}))
        return int(not can_train)
    console = plain_console(sys.stdout)
    for finding in findings:
        verdict = "error" if finding.fatal else "warning" if finding.fix else "ok"
        console.print(printable(f"{verdict:<8}{finding.subject:<14}{finding.found}"))
        if finding.fix:
            console.print(printable(f"{'':<22}{finding.fix}"))
    return int(not can_train)


_IMPORTED = ("torch", "deepspeed", "transformers", "peft", "datasets")
_SLOWER = "Until then training is slower: the offloaded optimizer is torch's, and a GPU's kernels are not fused."
# The files of a 9B model take about this much, and so do its offloaded weights.
_A_MODEL = 20 * GIB


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    fix: str | None = None
    fatal: bool = False


def check_machine(cache: Path) -> Iterator[Finding]:
    yield Finding("glm-finetune", f"{__version__}, on Python {platform.python_version()} and {platform.platform()}")
    yield from (libraries := list(_libraries()))
    if not any(finding.fatal and finding.subject == "torch" for finding in libraries):
        yield from _devices(importlib.import_module("torch"))
    compiler = os.environ.get("CXX", "c++")
    yield _compiler(compiler)
    if _output(compiler, "-fsyntax-only", "-xc++", "-", given="#include <libaio.h>") is None:
        fix = "Only NVMe offload needs it. Install a compiler and libaio-dev (libaio-devel on Red Hat)."
        yield Finding("async I/O", "libaio.h cannot be included", fix)
    else:
        yield Finding("async I/O", "libaio.h is there")
    total, free = host_memory(), min(psutil.virtual_memory().available, host_memory())
    fix = "Other programs hold most of it, and `finetune plan` counts on all. Stop them."
    yield Finding("memory", f"{gib(free)} free of {gib(total)}", fix if free < total / 2 else None)
    yield _disk(Path.cwd(), "set output.dir to a folder")
    yield _disk(cache, "set FINETUNE_CACHE to a folder")


def _libraries() -> Iterator[Finding]:
    try:
        wanted = [Requirement(line) for line in requires("glm-finetune") or ()]
    except PackageNotFoundError:
        # A clone that was never installed.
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


def _devices(torch: Any) -> Iterator[Finding]:
    if problem := gpu_problem(range(gpus := torch.cuda.device_count())):
        # With one GPU that works, CUDA_VISIBLE_DEVICES is enough.
        yield Finding("devices", *problem, fatal=all(gpu_problem([index]) for index in range(gpus)))
        return
    if not torch.cuda.is_available():
        fix = "Training runs on the CPU, which suits only small models. For more, use a machine with an NVIDIA card."
        if _output("nvidia-smi", "-L"):
            built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
            fix = f"torch is built for {built}. Check CUDA_VISIBLE_DEVICES, or install a build for nvidia-smi's CUDA."
        yield Finding("devices", f"no GPU that torch can use, {usable_cores()} CPU cores", fix)
        is_slow = is_slow_on_cpu("bf16")
        yield Finding("bf16", "is slow on this CPU, where auto takes fp32" if is_slow else "works on this CPU")
        yield Finding("CUDA", "not needed without a GPU")
        return
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    yield Finding("devices", ", ".join(f"{card.name} ({gib(card.total_memory)})" for card in cards))
    if all(card.major >= 8 for card in cards):
        yield Finding("bf16", "works on every card")
    else:
        yield Finding("bf16", "is missing on a card", "Leave model.dtype at auto, which then takes fp16.")
    yield Finding("CUDA", f"torch brings its own, {torch.version.cuda}; no toolkit is needed")


def _compiler(compiler: str) -> Finding:
    if not (found := _output(compiler, "--version")):
        return Finding("compiler", f"{compiler} does not run", f"Install g++, or set CXX. {_SLOWER}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Finding("compiler", "Python.h is missing", f"Install python3-dev. {_SLOWER}")
    return Finding("compiler", found.splitlines()[0])


def _disk(folder: Path, remedy: str) -> Finding:
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("disk", f"{folder} cannot be written", f"Change its permissions, or {remedy} that can.")
    free = shutil.disk_usage(existing).free
    fix = f"Free some space, or {remedy} on another disk." if free < _A_MODEL else None
    return Finding("disk", f"{gib(free)} free for {folder}", fix)


def _output(*command: str, given: str = "") -> str | None:
    """None if the command fails in any way."""
    try:
        return subprocess.run(command, input=given, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
