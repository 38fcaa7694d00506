"""The few lines before step 1 that say what is about to happen."""

from typing import get_args

from finetune.checkpoint.run_folder import RunFolder
from finetune.config.schema import Part
from finetune.data.dataset import Dataset
from finetune.data.report import notes as data_notes
from finetune.distributed.hardware import is_slow_on_cpu
from finetune.errors import counted
from finetune.kernels import KernelName
from finetune.kernels.selection import KernelChoice
from finetune.objectives.losses import beta_of
from finetune.planner.advice import advise, shortfall
from finetune.planner.summary import as_rows, memory_text, precision_text, quantization_notes, ranks_text, steps_text
from finetune.training.run_spec import Job
from finetune.training.setup import RunSetup


def summary(job: Job, setup: RunSetup) -> str:
    recipe, family, plan = job.recipe, job.pretrained.family, setup.plan
    trained = plan.stats.trained.sum()
    total = job.weights.parameters
    modes = ", ".join(f"{part} {recipe.tune.mode(part)}" for part in get_args(Part) if part in job.trained_parts)
    rows = [
        ("model", f"{job.pretrained.path} ({family.name}, {total:,} parameters, {precision_text(plan)})"),
        ("trainable", f"{trained:,} parameters ({trained / total:.2%}): {modes}"),
        ("data", _data(job.data.train)),
        *([("eval", _data(job.data.eval, held_out=not recipe.data.eval))] if job.data.eval else []),
        *(
            [("objective", f"{recipe.train.objective}, with beta {beta_of(recipe.train):g}")]
            * recipe.train.objective_spec.pairs
        ),
        ("steps", steps_text(plan)),
        ("ranks", ranks_text(plan)),
        *([("kernels", _kernels(job, setup.kernels))] if plan.hardware.gpu_bytes or setup.kernels.seconds else []),
        ("memory", memory_text(plan)),
        ("output", str(recipe.output.dir)),
        *(("note", note) for note in _notes(job, setup)),
    ]
    if not plan.fits:
        rows.append(("warning", f"This run will probably not fit: it {shortfall(plan)}. {advise(plan).text}"))
    return as_rows(rows)


def _kernels(job: Job, kernels: KernelChoice) -> str:
    if not kernels.fast:
        return "plain torch operations" + (", as model.kernels asks" if job.recipe.model.kernels == "torch" else "")
    names = ", ".join(name for name in get_args(KernelName) if name in kernels.fast)
    text = f"fast {names} (compiled and checked in {kernels.seconds:.1f} s)"
    if "attention" in kernels.unsupported:
        text += "; flash attention needs 16 bits, and Ampere or later"
    return text


def _rejection_notes(job: Job, kernels: KernelChoice) -> list[str]:
    """Give one note for each thing that went wrong: a missing compiler stops several kernels in the same way."""
    notes = []
    for failure in dict.fromkeys(kernels.rejected.values()):
        names = [name for name in get_args(KernelName) if kernels.rejected.get(name) == failure]
        subject = f"{', '.join(names)} kernel{'s' if len(names) > 1 else ''}"
        notes.append(f"The fast {subject} {failure}, so all ranks use the plain operations instead.")
    if any(failure.startswith("did not compile") for failure in kernels.rejected.values()):
        logs = RunFolder(job.recipe.output.dir).logs
        notes.append(f"`finetune doctor` checks the compiler. The traceback is in {logs}.")
    return notes


def _data(dataset: Dataset, *, held_out: bool = False) -> str:
    names = "held out" if held_out else ", ".join(part.files.name for part in dataset.pool.parts)
    tokens, supervised = dataset.lengths.sum(), dataset.supervised.sum()
    images = f", {counted(int(dataset.images.sum()), 'image')}" * bool(dataset.images.any())
    return f"{names}: {counted(len(dataset), dataset.unit)}{images}, {tokens:,} tokens, {supervised:,} supervised"


def _notes(job: Job, setup: RunSetup) -> list[str]:
    notes = [*job.tuning.notes, *job.zero.notes(), *_rejection_notes(job, setup.kernels)]
    if job.zero.offload("optimizer") and not setup.cpu_adam:
        notes.append("DeepSpeed's cpu_adam did not compile (see the log), so we fall back to torch's AdamW on the CPU.")
    if setup.plan.hardware.gpu_bytes is None and is_slow_on_cpu(precision := setup.plan.precision):
        notes.append(f"This CPU emulates {precision}, up to 100 times more slowly. For speed, set model.dtype=fp32.")
    notes += quantization_notes(setup.plan)
    if job.pretrained.family.remote_logits:
        notes.append("The model's own code runs conversations one at a time, and holds all their logits.")
    elif job.recipe.data.packing and not job.packs:
        notes.append("This architecture cannot be packed safely, so conversations run one at a time.")
    if job.trains_vision and not job.data.train.images.any():
        notes.append("No conversation has an image, so the vision parts learn nothing. Freeze them to save time.")
    notes += data_notes(job.data)
    if job.data.skipped:
        notes.append(f"{RunFolder(job.recipe.output.dir).skipped} says what is wrong with each skipped row.")
    return notes
