"""Writes into each shipped recipe the memory that it is planned to need: `python -m benchmarks.recipe_memory`.

The models have the published sizes, and every conversation has the recipes' 4,096 tokens, including those of an image.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.watch import GIB, ROOT, our_plan, scratch_folder
from benchmarks.workloads import GLM_4_9B, GLM_4V_ENCODER

_LENGTH, _IMAGE_TOKENS, _IMAGE_SIZE = 4096, 1602, (1120, 1120)
_STATEMENT = re.compile(r"(# Planned.*\n)?(?=^(model|extends):)", re.MULTILINE)


def _legacy(*sizes: dict[str, int]) -> Callable[[Path], Path]:
    return lambda folder: workloads.write_legacy(folder, *sizes, weights=False)


def _native(model_type: str, **changes: int) -> Callable[[Path], Path]:
    """Return a function that writes a model's config. Sizes not in `changes` are transformers' defaults."""
    return partial(workloads.write_native, sizes=changes, model_type=model_type, weights=False)


# Each entry has the model, and the number and size of the GPUs to plan for.
RECIPES = {
    "chatglm3_lora": (_legacy(GLM_4_9B | {"num_hidden_layers": 28, "vocab_size": 65_024}), 1, 16),
    "glm4_lora": (_legacy(GLM_4_9B), 1, 24),
    "glm4_qlora": (_legacy(GLM_4_9B), 1, 16),
    "glm4_dpo": (_legacy(GLM_4_9B), 1, 24),
    "glm4v_qlora": (_legacy(GLM_4_9B, GLM_4V_ENCODER), 1, 16),
    "glm4_full": (_legacy(GLM_4_9B), 4, 24),
    "glm4v_lora": (_legacy(GLM_4_9B, GLM_4V_ENCODER), 1, 24),
    "glm4v_full": (_legacy(GLM_4_9B, GLM_4V_ENCODER), 4, 24),
    "glm4_0414_lora": (_native("glm4"), 1, 24),
    "glm41v_lora": (_native("glm4v"), 1, 24),
    "glm_ocr_lora": (_native("glm_ocr", hidden_size=1536, intermediate_size=4608, head_dim=128), 1, 8),
    "glm47_flash_lora": (_native("glm4_moe_lite"), 4, 24),
    "glm45_air_lora": (_native("glm4_moe", head_dim=128), 4, 80),
    "glm45v_lora": (_native("glm4v_moe", head_dim=128), 4, 80),
    "glm5_lora": (_native("glm_moe_dsa"), 32, 80),
    "glm47_flash_qlora": (_native("glm4_moe_lite"), 1, 24),
    "glm45_air_qlora": (_native("glm4_moe", head_dim=128), 1, 80),
    "glm45_air_qlora_offload": (_native("glm4_moe", head_dim=128), 1, 24),
    "glm5_qlora": (_native("glm_moe_dsa"), 8, 80),
}


def write_inputs(name: str, folder: Path) -> dict[str, Any]:
    """Write a recipe's model, without weights, and a step's conversations. Return the settings that name them."""
    has_images = bool(re.search(r"\dv_|ocr", name))
    lengths = [_LENGTH - _IMAGE_TOKENS * has_images]
    data = workloads.write_data(folder / f"{name}.jsonl", lengths, images=has_images, size=_IMAGE_SIZE)
    if "dpo" in name:
        chosen = json.loads(data.read_text())["messages"]
        data.write_text(json.dumps({"messages": chosen, "rejected": chosen[-1]["content"][::-1]}))
    return {"model.path": RECIPES[name][0](folder / name), "data.train": f"[{{path: {data}, weight: 16}}]"}


def with_statement(name: str, folder: Path) -> str:
    """Return a recipe's text, with its comment about planned memory brought up to date."""
    settings, (_, cards, size) = write_inputs(name, folder), RECIPES[name]
    # The plan depends a little on the host's CPU, and the statement must be the same wherever it is written.
    with patch("torch.backends.cpu.get_cpu_capability", return_value="AVX512"):
        plan = our_plan(settings, "--ranks", cards, "--gpu-memory", size, recipe=f"{name}.yaml")
    if not plan["fits"]:
        raise SystemExit(f"{name} does not fit: {plan['advice']}")
    statement = (
        f"# Planned, not measured, for {cards} x {size} GB at 4,096 tokens: {plan['device_bytes'] / GIB:.1f} GiB "
        f"on each GPU, and {plan['host_bytes'] / GIB:.0f} GiB on the host.\n"
    )
    return _STATEMENT.sub(statement, (ROOT / "recipes" / f"{name}.yaml").read_text(), count=1)


if __name__ == "__main__":
    with scratch_folder() as scratch:
        for recipe in RECIPES:
            (ROOT / "recipes" / f"{recipe}.yaml").write_text(with_statement(recipe, scratch))
