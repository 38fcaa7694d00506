"""Trains LoRA as a tutorial would, on one rank: with transformers, peft, and ZeRO-3 at DeepSpeed's defaults.

transformers has no glm-4v-9b, so that model runs on this project's modules, with the vision encoder in the engine.
"""

import sys
import time
from typing import Any

import deepspeed
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.watch import finish
from benchmarks.workloads import ANSWER_SHARE
from finetune.config.schema import ModelSection
from finetune.data.batch import PackedSequences
from finetune.distributed.zero.startup import join_group
from finetune.models.spec import ModelSpec

ROWS_IN_A_PASS, WARM_STEPS, TIMED_STEPS = 2, 2, 2
_LEGACY_TARGETS = r".*encoder.*\.(query_key_value|dense|dense_h_to_4h|dense_4h_to_h)"


class WithImages(torch.nn.Module):
    """A wrapper of glm-4v that puts a random image at the start of each row."""

    def __init__(self, model: Any, image_size: int, vectors: int) -> None:
        super().__init__()
        self.model, self.image_size, self.vectors = model, image_size, vectors

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **_options: Any) -> dict[str, torch.Tensor]:
        """Return the mean cross-entropy. `input_ids` and `labels` are [rows, length]."""
        (rows, length), device = input_ids.shape, input_ids.device
        pixels = torch.randn(rows, 3, self.image_size, self.image_size, device=device)
        transformer = self.model.transformer
        hidden = transformer.embedding(input_ids)
        hidden = torch.cat([transformer.vision(pixels.to(hidden.dtype)), hidden[:, self.vectors :]], dim=1)
        positions = torch.arange(length, device=device)[None]
        logits = transformer.output_layer(transformer(hidden, positions, PackedSequences([length]))).float()
        return {"loss": torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def main(folder: str, length: int, rows: int) -> None:
    """Train on steps of `rows` random rows of `length` tokens, and report tokens per second and peak memory."""
    group, spec = join_group(), ModelSpec.open(ModelSection(path=folder))
    with group.device:
        model = spec.construct(torch.bfloat16)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.01)
    images: Any = spec.processor.images
    adapter = LoraConfig(r=8, lora_alpha=32, target_modules=_LEGACY_TARGETS if images else "all-linear")
    model = get_peft_model(model, adapter, autocast_adapter_dtype=False)
    module = WithImages(model, images.size, images.side**2 + 2) if images else model
    passes = rows // ROWS_IN_A_PASS
    settings: dict[str, Any] = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "gradient_clipping": 1.0}
    settings |= {"train_micro_batch_size_per_gpu": ROWS_IN_A_PASS, "gradient_accumulation_steps": passes}
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], lr=1e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=module.train(), optimizer=optimizer, config=settings)
    ends = []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        for _ in range(passes):
            ids = torch.randint(spec.config.vocab_size, (ROWS_IN_A_PASS, length), device=group.device)
            labels = ids.masked_fill(torch.arange(length, device=group.device) < (1 - ANSWER_SHARE) * length, -100)
            loss = engine(input_ids=ids, labels=labels, use_cache=False)["loss"]
            engine.backward(loss)
            engine.step()
        if not loss.isfinite():
            raise SystemExit("the loss is not finite")
        ends.append(time.perf_counter())
    finish([TIMED_STEPS * rows * length / (ends[-1] - ends[WARM_STEPS - 1]), group.peak_memory()])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
