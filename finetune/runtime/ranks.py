"""What a process knows of its place in the job from the launcher's environment, before torch is imported."""

import os
import tempfile
from pathlib import Path

import psutil


def own_rank() -> int:
    return int(os.environ.get("RANK", 0))


def share_cores() -> None:
    """Left alone, every rank would start a thread for each core. Call this before torch is imported."""
    cores = len(psutil.Process().cpu_affinity())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // int(os.environ.get("LOCAL_SIZE", 1)))))


def first_to_fail() -> bool:
    """True in just one of a launcher's ranks, so that a failure which all of them meet is printed once."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return True
    try:
        launcher = psutil.Process(os.getppid())
        job = f"{launcher.pid}-{launcher.create_time():.0f}-{os.environ.get('MASTER_PORT')}"
        Path(tempfile.gettempdir(), f"glm-finetune-{job}.failed").touch(exist_ok=False)
    except FileExistsError:
        return False
    except (OSError, psutil.Error):
        return own_rank() == 0
    return True
