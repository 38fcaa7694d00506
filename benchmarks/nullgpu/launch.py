"""Starts a script with the stub preloaded, and prints the report."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.nullgpu.build import cache_folder, stub_folder
from benchmarks.nullgpu.cards import CARDS
from benchmarks.nullgpu.table import render


def main() -> int:
    """Run the script that the command line names, and return the exit status."""
    arguments = _parse()
    stub = stub_folder()
    scratch = Path(tempfile.mkdtemp(prefix="nullgpu-"))
    command = [part.replace("{tmp}", str(scratch)) for part in arguments.command]
    environment = _environment(arguments, stub, scratch)
    with subprocess.Popen(
        [sys.executable, "-B", "-P", "-m", "benchmarks.nullgpu.guest", *command], env=environment
    ) as guest:
        # Ctrl-C reaches the script by itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: guest.terminate())
        status = guest.wait()
    if status or not (scratch / "report.json").exists():
        print(f"nullgpu: no report: the script ended with status {status}. {{tmp}} was {scratch}", file=sys.stderr)
        return status if status > 0 else 1
    report = {"command": arguments.command} | json.loads((scratch / "report.json").read_text())
    shutil.rmtree(scratch)
    print(render(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.nullgpu", description="Run a Python script on a GPU that only counts."
    )
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--memory-gib", type=float, metavar="N", help="the GPU's memory (default: the real GPU's)")
    parser.add_argument("--host-gib", type=int, default=0, metavar="N", help="the host memory that a run plans with")
    parser.add_argument("--driver", type=float, default=13.0, metavar="CUDA", help="the driver's CUDA version")
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="play rank 0 of N")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="stop after N steps (default and least: 3)")
    parser.add_argument(
        "--skewed-step", type=int, default=0, metavar="N", help="in step N, route every token to the first experts"
    )
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the report here too")
    parser.add_argument("--compiled-into", type=Path, metavar="DIR", help="another cache for compiled kernels")
    parser.add_argument("command", nargs="+", help="after --, a script and its arguments; {tmp} is a scratch folder")
    arguments = parser.parse_args()
    if arguments.steps < 3:
        parser.error("--steps must be at least 3: one to warm up, one to time the host, and one to trace")
    if arguments.ranks < 1 or (arguments.memory_gib is not None and arguments.memory_gib < 1):
        parser.error("--ranks and --memory-gib must be at least 1")
    if not Path(arguments.command[0]).is_file():
        parser.error(f"{arguments.command[0]} is not a file. Name a Python script, without `python` before it")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def _environment(arguments: argparse.Namespace, stub: Path, scratch: Path) -> dict[str, str]:
    def before(name: str, path: Path) -> str:
        return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))

    card, cache = CARDS[arguments.card], cache_folder()
    compiled = arguments.compiled_into or cache
    defaults = {
        # Idle OpenMP threads spin, which would count as the host's work.
        "OMP_NUM_THREADS": 1,
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        # So that every run meets its images for the first time.
        "FINETUNE_CACHE": scratch / "cache",
    }
    settings = {
        "LD_PRELOAD": before("LD_PRELOAD", stub / "libcuda.so.1"),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", stub),
        "PYTHONPATH": before("PYTHONPATH", Path(__file__).resolve().parents[2]),
        "NULLGPU_CARD": arguments.card,
        "NULLGPU_CAPABILITY": card.capability,
        "NULLGPU_MULTIPROCESSORS": card.multiprocessors,
        "NULLGPU_BYTES": int(arguments.memory_gib * 2**30) if arguments.memory_gib else card.memory_mib << 20,
        "NULLGPU_HOST_BYTES": arguments.host_gib << 30,
        "NULLGPU_DRIVER": 1000 * int(arguments.driver) + round(100 * (arguments.driver % 1)),
        "NULLGPU_GPUS": arguments.ranks,
        "NULLGPU_STEPS": arguments.steps,
        "NULLGPU_SKEWED_STEP": arguments.skewed_step,
        "NULLGPU_REPORT": scratch / "report.json",
        # What a launcher gives its first rank. Nothing listens or connects at the address.
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": arguments.ranks,
        "LOCAL_SIZE": arguments.ranks,
        "LOCAL_WORLD_SIZE": arguments.ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(arguments.ranks))),
        "DS_ACCELERATOR": "cuda",
        # Apart from the usual caches, because tuning here picks its winners from made-up times.
        "TORCH_EXTENSIONS_DIR": cache / "extensions" / sys.prefix.strip(os.sep).replace(os.sep, "-"),
        "TORCHINDUCTOR_CACHE_DIR": compiled / "inductor",
        "TRITON_CACHE_DIR": compiled / "triton",
        "PYTORCH_KERNEL_CACHE_PATH": cache,
        "TRITON_LIBCUDA_PATH": stub,
        # Inductor then launches through Triton, where the roofline sees the arguments.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": 0,
    }
    return {name: str(value) for name, value in (defaults | dict(os.environ) | settings).items()}
