"""The few lines before step 1 that say what is about to happen."""

from pathlib import Path
from typing import get_args

from finetune.config.schema import Part
from finetune.data.corpus import Corpus
from finetune.runtime.group import Group
from finetune.training.assembly import Setup
from finetune.training.job import Job

_EXAMPLE_LINES = 5


def summary(job: Job, setup: Setup, group: Group) -> str:
    recipe, family = job.recipe, job.pretrained.family
    trained = job.sizes().trained
    buffers = dict(job.skeleton.named_buffers())
    total = sum(spec.numel for name, spec in job.weights.specs.items() if name not in buffers)
    parts = {family.part_of(name) for name in job.identity.tensors}
    modes = ", ".join(f"{part} {recipe.tune.mode(part)}" for part in get_args(Part) if part in parts)
    passes = f"packed into passes of {job.pass_tokens:,} tokens" if job.packs else "one in each pass"
    offload = "".join(
        f", {name} on {'NVMe' if device == 'nvme' else 'CPU'}"
        for what, name in (("optimizer", "optimizer"), ("param", "weights"))
        if (device := job.zero.offload(what))
    )
    rows = [
        ("model", f"{job.pretrained.path} ({family.name}, {total:,} parameters, {setup.precision})"),
        ("trainable", f"{trained:,} parameters ({trained / total:.2%}): {modes}"),
        ("data", _data(recipe.data.train, job.corpus)),
        *([("eval", _data(recipe.data.eval, job.eval_corpus))] if recipe.data.eval and job.eval_corpus else []),
        ("steps", f"{job.total_steps:,} of {_conversations(recipe.train.batch_size)}, {passes}"),
        (
            "ranks",
            f"{group.size} on {group.device.type}, ZeRO-{job.zero.stage}{offload}"
            + ", activation checkpointing" * setup.recomputes,
        ),
        ("output", str(recipe.output.dir)),
        *(("note", note) for note in _notes(job, setup)),
    ]
    return "\n".join(f"{label:<10} {text}" for label, text in rows)


def _data(path: Path, corpus: Corpus) -> str:
    tokens, supervised = corpus.lengths.sum(), corpus.supervised.sum()
    images = f" ({corpus.has_image.sum():,} with an image)" * bool(corpus.has_image.any())
    return f"{path}: {_conversations(len(corpus))}{images}, {tokens:,} tokens, {supervised:,} supervised"


def _conversations(count: int) -> str:
    return f"{count:,} conversation{'s' * (count != 1)}"


def _notes(job: Job, setup: Setup) -> list[str]:
    notes = [*job.tuning.notes, *job.zero.notes()]
    if job.zero.offload("optimizer") and not setup.cpu_adam:
        notes.append("DeepSpeed's cpu_adam did not compile (see the log), so we fall back to torch's AdamW on the CPU.")
    if job.recipe.data.packing and not job.packs:
        notes.append("This architecture cannot be packed safely, so conversations run one at a time.")
    if job.trains_vision and not job.corpus.has_image.any():
        notes.append("No conversation has an image, so the vision parts learn nothing. Freeze them to save time.")
    limit = "data.max_length" if job.max_length == job.recipe.data.max_length else "the model's context"
    for path, corpus in ((job.recipe.data.train, job.corpus), (job.recipe.data.eval, job.eval_corpus)):
        fates = {"cut to whole turns": corpus.report.shortened, "dropped": corpus.report.dropped} if corpus else {}
        for fate, lines in fates.items():
            if lines:
                examples = ", ".join(map(str, lines[:_EXAMPLE_LINES])) + ", ..." * (len(lines) > _EXAMPLE_LINES)
                over = f"{_conversations(len(lines))} over {job.max_length:,} tokens ({limit})"
                notes.append(f"{path}: {over} {fate}: line {examples}")
    return notes
