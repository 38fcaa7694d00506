"""A plan in words. A run's summary and `finetune plan` share these lines."""

from finetune.distributed.hardware import gib
from finetune.errors import counted, one_line
from finetune.models.quantization import not_quantized_note
from finetune.planner.plan import Plan


def precision_text(plan: Plan) -> str:
    """Name the precision, and how many layers are quantized."""
    if quantize := plan.recipe.model.quantize:
        return f"{plan.precision}, {counted(len(plan.stats.quantized), 'linear layer')} in {quantize}"
    return plan.precision


def quantization_notes(plan: Plan) -> list[str]:
    """Say what `model.quantize` leaves as it is."""
    quantize, notes = plan.recipe.model.quantize, []
    if plan.stats.not_quantized:
        notes.append(not_quantized_note(quantize, plan.stats.not_quantized))
    if quantize and plan.stats.has_experts:
        notes.append("The routed experts are not linear layers, and are not quantized.")
    return notes


def steps_text(plan: Plan) -> str:
    """Give the number of steps, the batch size and the size of a micro-batch."""
    packed = f"packed into micro-batches of {plan.strategy.micro_batch_tokens:,} tokens"
    batch = counted(plan.recipe.train.batch_size, plan.dataset.unit)
    return f"{plan.workload.total_steps:,}, each with up to {batch}, {packed if plan.model.packs else 'one at a time'}"


def ranks_text(plan: Plan) -> str:
    """Give the ranks, the ZeRO stage, what is offloaded, and the memory strategy."""
    zero, strategy, blocks = plan.zero, plan.strategy, len(plan.stats.recomputable)
    facts = [f"{plan.hardware.ranks} on {'cuda' if plan.hardware.gpu_bytes else 'cpu'}", f"ZeRO-{zero.stage}"]
    for what, name in (("optimizer", "optimizer"), ("param", "weights")):
        if device := zero.offload(what):
            facts.append(f"{name} on {'NVMe' if device == 'nvme' else 'CPU'}")
    if strategy.keeps_gathered and plan.hardware.ranks > 1:
        facts.append("weights kept gathered")
    if plan.hardware.gpu_bytes and plan.stats.stages and plan.workload.step_images:
        facts.append("vision encoder " + ("on the GPU" if strategy.keeps_encoder else "streamed from the host"))
    if strategy.recomputed:
        some = f" in {strategy.recomputed} of {blocks} blocks" if strategy.recomputed < blocks else ""
        facts.append(f"activation checkpointing{some}{' with offload' if strategy.offloads_activations else ''}")
    return ", ".join(facts)


def memory_text(plan: Plan) -> str:
    """Give the predicted memory of one device and of the host."""
    device = "GPU" if plan.hardware.gpu_bytes else "rank"
    return f"{gib(plan.memory.device_bytes)} of tensors on a {device}, {gib(plan.memory.host_bytes)} on the host"


def as_rows(rows: list[tuple[str, str]]) -> str:
    """Lay out labels and their texts in two columns."""
    return "\n".join(f"{label:<10} {one_line(text)}" for label, text in rows)
