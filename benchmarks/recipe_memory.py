"""Writes into each shipped recipe the memory that it is planned to need: `python -m benchmarks.recipe_memory`.

The models have the published sizes, and every conversation has the recipe's length, including an image's tokens.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.watch import GIB, ROOT, our_plan, scratch_folder
from benchmarks.workloads import GLM_4_9B, GLM_4_9B_1M, GLM_4V_ENCODER, GLM_53_FLASH

_IMAGE_TOKENS, _IMAGE_SIZE = 1602, (1120, 1120)
_STATEMENT = re.compile(r"(# Planned.*\n)?(?=^(model|extends):)", re.MULTILINE)
WriteModel = Callable[[Path], Path]


class Target(NamedTuple):
    """The model, the GPUs and the conversations that a recipe is planned for."""

    write_model: WriteModel
    gpus: int
    gib: int
    images: bool = False
    length: int = 4096
    """The tokens of a conversation. If replies are sampled, that has the reference reply, and the prompt is shorter."""
    write_teacher: WriteModel | None = None


def _legacy(*sizes: dict[str, int]) -> WriteModel:
    return lambda folder: workloads.write_legacy(folder, *sizes, weights=False)


def _native(model_type: str, **changes: int) -> WriteModel:
    """Return a function that writes a model's config. Sizes not in `changes` are transformers' defaults."""
    return partial(workloads.write_native, sizes=changes, model_type=model_type, weights=False)


def _in_fp8(write_model: WriteModel) -> WriteModel:
    return lambda folder: workloads.declare_fp8(write_model(folder))


_GLM_4, _GLM_4V = _legacy(GLM_4_9B), _legacy(GLM_4_9B, GLM_4V_ENCODER)
_AIR, _GLM_47_FLASH, _GLM_5 = _native("glm4_moe", head_dim=128), _native("glm4_moe_lite"), _native("glm_moe_dsa")
_GLM_53_FLASH = _in_fp8(_native("glm5_next", **GLM_53_FLASH))
_GLM_4_32B = {"num_hidden_layers": 61, "hidden_size": 6144, "num_attention_heads": 48, "intermediate_size": 23_040}
RECIPES = {
    "chatglm3_lora": Target(_legacy(GLM_4_9B | {"num_hidden_layers": 28, "vocab_size": 65_024}), 1, 16),
    "glm4_lora": Target(_GLM_4, 1, 24),
    "glm4_qlora": Target(_GLM_4, 1, 16),
    "glm4_dpo": Target(_GLM_4, 1, 24),
    "glm4_grpo": Target(_GLM_4, 1, 24, length=1024),
    "glm4_kto": Target(_GLM_4, 1, 24),
    "glm4_full": Target(_GLM_4, 4, 24),
    "glm4_long": Target(_legacy(GLM_4_9B_1M), 8, 80, length=1 << 20),
    "glm4v_lora": Target(_GLM_4V, 1, 24, images=True),
    "glm4v_qlora": Target(_GLM_4V, 1, 16, images=True),
    "glm4v_full": Target(_GLM_4V, 4, 24, images=True),
    "glm4_0414_lora": Target(_native("glm4"), 1, 24),
    "glm41v_lora": Target(_native("glm4v"), 1, 24, images=True),
    "glm41v_grpo": Target(_native("glm4v"), 1, 80, images=True, length=2048),
    "glm4_0414_distill": Target(_native("glm4"), 1, 80, length=1024, write_teacher=_native("glm4", **_GLM_4_32B)),
    "glm_ocr_lora": Target(_native("glm_ocr", hidden_size=1536, intermediate_size=4608, head_dim=128), 1, 8, True),
    "glm47_flash_lora": Target(_GLM_47_FLASH, 4, 24),
    "glm47_flash_qlora": Target(_GLM_47_FLASH, 1, 24),
    "glm45_air_lora": Target(_AIR, 4, 80),
    "glm45_air_qlora": Target(_AIR, 1, 80),
    "glm45_air_qlora_offload": Target(_AIR, 1, 24),
    "glm45v_lora": Target(_native("glm4v_moe", head_dim=128), 4, 80, images=True),
    "glm5_lora": Target(_GLM_5, 32, 80),
    "glm5_qlora": Target(_GLM_5, 8, 80),
    "glm53_lora": Target(_in_fp8(_GLM_5), 16, 80),
    "glm53_flash_lora": Target(_GLM_53_FLASH, 8, 80, images=True),
    "glm53_flash_qlora": Target(_GLM_53_FLASH, 4, 80, images=True),
}


def write_inputs(name: str, target: Target, folder: Path) -> dict[str, Any]:
    """Write a target's model, without weights, and a step of conversations. Return the settings that name them."""
    lengths = [target.length - _IMAGE_TOKENS * target.images]
    data = workloads.write_data(folder / f"{name}.jsonl", lengths, images=target.images, size=_IMAGE_SIZE)
    copies = 32 if target.write_teacher else 16
    if "kto" in name:
        data.write_text(json.dumps(json.loads(data.read_text()) | {"label": True}))
    if "dpo" in name:
        chosen = json.loads(data.read_text())["messages"]
        data.write_text(json.dumps({"messages": chosen, "rejected": chosen[-1]["content"][::-1]}))
    settings: dict[str, Any] = {
        "model.path": target.write_model(folder / name),
        "data.train": f"[{{path: {data}, weight: {copies}}}]",
    }
    if target.write_teacher:
        settings["teacher.path"] = target.write_teacher(folder / f"{name}-teacher")
    return settings


def with_statement(name: str, folder: Path) -> str:
    """Return a recipe's text, with its comment about planned memory brought up to date."""
    target = RECIPES[name]
    settings = write_inputs(name, target, folder)
    # The plan depends a little on the host's CPU, and the statement must be the same wherever it is written.
    with patch("torch.backends.cpu.get_cpu_capability", return_value="AVX512"):
        plan = our_plan(settings, "--ranks", target.gpus, "--gpu-memory", target.gib, recipe=f"{name}.yaml")
    if not plan["fits"]:
        raise SystemExit(f"{name} does not fit: {plan['advice']}")
    length = "with the longest replies" if plan["rollout_slots"] else f"at {target.length:,} tokens"
    statement = (
        f"# Planned, not measured, for {target.gpus} x {target.gib} GB {length}: "
        f"{plan['device_bytes'] / GIB:.1f} GiB on each GPU, and {plan['host_bytes'] / GIB:.0f} GiB on the host.\n"
    )
    return _STATEMENT.sub(statement, (ROOT / "recipes" / f"{name}.yaml").read_text(), count=1)


if __name__ == "__main__":
    with scratch_folder() as scratch:
        for recipe in RECIPES:
            (ROOT / "recipes" / f"{recipe}.yaml").write_text(with_statement(recipe, scratch))
