"""Builds the CUDA stub for the active environment's torch, on first use."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_SOURCES = Path(__file__).resolve().parent / "stub"
_IMPORTED = re.compile(r"\b(?:(?:__)?cuda[A-Z]|cu(?!File)[A-Z]|cublas|nccl)\w+")
_DRIVER_CALL = re.compile(r"\b(cu[A-Z]\w+)\(")
_LIBRARIES = {
    "torch": [f"lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "*_nvrtc", "torch_nvshmem")],
    "bitsandbytes": ["libbitsandbytes_cuda13*.so"],
}


def cache_folder() -> Path:
    """Return the folder that holds the built stub and the compiled kernels."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nullgpu")
    return Path(os.environ.get("NULLGPU_CACHE") or default).expanduser().absolute()


def stub_folder() -> Path:
    """Return the folder of libcuda.so.1 and libnvidia-ml.so.1, after building them if necessary."""
    if not (_find("nvidia", "cu13/include") and _find("torch", "lib/libtorch_cuda.so") and _find("triton", "backends")):
        raise SystemExit("nullgpu: this Python needs triton and the CUDA 13 build of torch.")
    digest = hashlib.sha256()
    for source in (*sorted(_SOURCES.iterdir()), Path(__file__)):
        digest.update(source.read_bytes())
    for package in ("torch", "triton", "bitsandbytes"):
        with suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(package).encode())
    folder = cache_folder() / f"stub-{digest.hexdigest()[:16]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (built := Path(scratch, "built")).mkdir()
            _build(built)
            # Another run may have finished first.
            with suppress(OSError):
                built.rename(folder)
    return folder


def _build(folder: Path) -> None:
    if not (shutil.which("g++") and shutil.which("nm")):
        raise SystemExit("nullgpu: building the stub needs g++ and nm.")
    print("nullgpu: building the stub", flush=True)
    # Whatever the stub does not define returns success.
    lines = ['extern "C" int nullgpu_succeed() { return 0; }']
    lines += [f'extern "C" int {name}() __attribute__((weak, alias("nullgpu_succeed")));' for name in _wanted()]
    (rest := folder / "rest.cpp").write_text("\n".join(lines))
    includes = [*_find("nvidia", "cu13/include"), *_find("triton", "backends/nvidia/include")]
    nvml = _SOURCES / "nvml.cpp"
    for name, sources in {
        "libcuda.so.1": [*{*_SOURCES.glob("*.cpp")} - {nvml}, rest],
        "libnvidia-ml.so.1": [nvml],
    }.items():
        options = ["-O1", "-std=c++20", "-shared", "-fPIC", "-fvisibility-inlines-hidden", f"-Wl,-soname,{name}"]
        options += [f"-isystem{include}" for include in includes]
        subprocess.run(["g++", *options, *sources, "-o", folder / name, "-ldl"], check=True)


def _wanted() -> list[str]:
    """List the functions of CUDA, cuBLAS and NCCL that torch, bitsandbytes and Triton call."""
    libraries = [path for package, patterns in _LIBRARIES.items() for each in patterns for path in _find(package, each)]
    listing = subprocess.run(["nm", "-D", "--undefined-only", *libraries], check=True, capture_output=True, text=True)
    names = {name for line in listing.stdout.splitlines() if _IMPORTED.fullmatch(name := _symbol(line))}
    for source in _find("triton", "backends/nvidia/driver.c"):
        # cuda.h gives some of them a version.
        names |= {name + suffix for name in _DRIVER_CALL.findall(source.read_text()) for suffix in ("", "_v2")}
    return sorted(names)


def _symbol(line: str) -> str:
    return line.rpartition(" ")[2].partition("@")[0]


def _find(package: str, pattern: str) -> list[Path]:
    """Find files in a package without importing it."""
    spec = importlib.util.find_spec(package)
    roots = (spec and spec.submodule_search_locations) or ()
    return [path for root in roots for path in Path(root).glob(pattern)]
