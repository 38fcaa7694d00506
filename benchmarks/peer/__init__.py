"""Installs and configures the peer, LLaMA-Factory, in an environment of its own and with its fastest settings."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version

NAME = "LLaMA-Factory 0.9.5"
_HERE = Path(__file__).parent
CPU_SHIM, RUN_EXP = _HERE / "cpu_shim", _HERE / "run_exp.py"


def install(folder: Path) -> None:
    """Build its environment, with Liger's kernels, and with the torch and the DeepSpeed that we run on."""
    same = [f"{name}=={Version(version(name)).public}" for name in ("torch", "deepspeed")]
    wanted, marker = ["llamafactory==0.9.5", "liger-kernel==0.8.7", *same], folder / "installed"
    if not marker.exists() or marker.read_text().split() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", *wanted], check=True)
        marker.write_text("\n".join(wanted))


def write_settings(folder: Path, model: Path, data: Path, deepspeed: str, **changes: Any) -> Path:
    """Write the settings for LoRA as in our shipped recipe, without recomputation. `deepspeed` names a file here."""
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
        "disable_gradient_checkpointing": True,
        "deepspeed": _HERE / deepspeed,
        "learning_rate": 1e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    (path := folder / "peer.yaml").write_text(json.dumps(settings | changes, default=str))
    return path


def packed_tokens(folder: Path) -> list[int]:
    """Count the tokens, without padding, in each pack that the peer made."""
    from datasets import load_from_disk

    return [sum(map(bool, mask)) for mask in load_from_disk(folder / "tokenized")["train"]["attention_mask"]]
