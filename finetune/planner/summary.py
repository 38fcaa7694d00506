"""A plan in words. A run's summary and `finetune plan` share these lines."""

from finetune.distributed.hardware import gib
from finetune.errors import counted, one_line
from finetune.planner.plan import Plan

_STREAMED_FROM = {"pinned": "pinned memory", "host": "the host", "files": "their files"}


def precision_text(plan: Plan) -> str:
    """Name the precision, and how many layers are quantized."""
    if quantize := plan.recipe.model.quantize:
        experts = " and the routed experts" if plan.stats.quantized.experts else ""
        return f"{plan.precision}, {counted(len(plan.stats.quantized.linears), 'linear layer')}{experts} in {quantize}"
    return plan.precision


def quantization_notes(plan: Plan) -> list[str]:
    """Say what `model.quantize` leaves as it is."""
    model, stats = plan.recipe.model, plan.stats
    notes = [*stats.quantized.notes]
    if model.quantize and stats.has_experts and not stats.routed:
        notes.append("This architecture's routed experts are not linear layers, and are not quantized.")
    elif model.quantize and stats.routed and not model.quantize_experts:
        notes.append("The routed experts are not quantized: model.quantize_experts is false for this run.")
    return notes


def plan_warnings(plan: Plan) -> list[str]:
    """Say if some ranks will have nothing to train on."""
    ranks, batch_size = plan.hardware.dims.data, plan.recipe.train.batch_size
    if ranks <= (in_a_step := min(batch_size, len(plan.dataset))):
        return []
    advice = f"Raise train.batch_size to at least {ranks}, or use" if in_a_step == batch_size else "Use"
    return [
        f"There are {ranks} ranks, but a step has only {counted(in_a_step, plan.dataset.unit)}, so some ranks have "
        f"none to train on. {advice} fewer ranks if the model fits them."
    ]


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
    if strategy.expert_ranks > 1:
        facts.append(f"experts spread over {strategy.expert_ranks} ranks")
    if place := _STREAMED_FROM.get(plan.expert_home or ""):
        facts.append(f"experts streamed from {place}")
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
