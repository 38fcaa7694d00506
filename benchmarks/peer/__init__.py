"""LLaMA-Factory, in an environment of its own and at its best."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version

NAME = "LLaMA-Factory 0.9.5"
_HERE = Path(__file__).parent


def install(folder: Path) -> None:
    """With the torch and the DeepSpeed that we run on."""
    if not (marker := folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        same = [f"{name}=={Version(version(name)).public}" for name in ("torch", "deepspeed")]
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "llamafactory==0.9.5", *same], check=True)
        marker.touch()
    shutil.copy(_HERE / "sitecustomize.py", next(folder.glob("lib/python*/site-packages")))


def write_settings(folder: Path, model: Path, data: Path, run: Path, epochs: int, dtype: str) -> Path:
    """Two packs of 1,024 tokens make a step of about 8 conversations."""
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": str(data), "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    (folder / "dataset_info.json").write_text(json.dumps({"bench": entry}))
    settings: dict[str, Any] = {
        "model_name_or_path": model,
        "template": "glm4",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": 8,
        "lora_alpha": 32,
        "lora_target": "all",
        "dataset": "bench",
        "dataset_dir": folder,
        "tokenized_path": folder / "tokenized",
        "cutoff_len": 1024,
        "neat_packing": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "disable_gradient_checkpointing": True,
        "bf16": dtype == "bf16",
        "deepspeed": _HERE / "zero3_offload.json",
        "learning_rate": 1e-4,
        "num_train_epochs": epochs,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": run,
    }
    (path := folder / "peer.yaml").write_text(json.dumps(settings, default=str))
    return path


def packed_tokens(folder: Path) -> list[int]:
    """The real tokens in each pack that the peer made."""
    from datasets import load_from_disk

    return [sum(map(bool, mask)) for mask in load_from_disk(folder / "tokenized")["train"]["attention_mask"]]
