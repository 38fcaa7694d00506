"""A plan in words, the same before a run as in `finetune plan`."""

from finetune.distributed.hardware import gib
from finetune.errors import counted
from finetune.models.quantization import not_quantized_note
from finetune.planner.plan import Plan


def precision_text(plan: Plan) -> str:
    quantize = plan.outline.recipe.model.quantize
    return plan.precision + f", {counted(len(plan.outline.quantized), 'linear layer')} in {quantize}" * bool(quantize)


def quantization_notes(plan: Plan) -> list[str]:
    outline, notes = plan.outline, []
    if outline.not_quantized:
        notes.append(not_quantized_note(outline.recipe.model.quantize, outline.not_quantized))
    if outline.recipe.model.quantize and plan.stats.has_experts:
        notes.append("The routed experts are not linear layers, and are not quantized.")
    return notes


def steps_text(plan: Plan) -> str:
    outline = plan.outline
    passes = (
        f"packed into passes of {plan.strategy.micro_batch_tokens:,} tokens" if outline.packs else "one in each pass"
    )
    batch = counted(outline.recipe.train.batch_size, outline.data.train.unit)
    return f"{outline.total_steps:,}, each with up to {batch}, {passes}"


def ranks_text(plan: Plan) -> str:
    zero, strategy, blocks = plan.outline.zero, plan.strategy, len(plan.stats.recomputable)
    words = [f"{plan.hardware.ranks} on {'cuda' if plan.hardware.gpu_bytes else 'cpu'}", f"ZeRO-{zero.stage}"]
    for what, name in (("optimizer", "optimizer"), ("param", "weights")):
        if device := zero.offload(what):
            words.append(f"{name} on {'NVMe' if device == 'nvme' else 'CPU'}")
    if strategy.keeps_gathered and plan.hardware.ranks > 1:
        words.append("weights kept gathered")
    if plan.hardware.gpu_bytes and plan.stats.stages and plan.workload.most_in_a_step[1]:
        words.append("vision encoder " + ("on the GPU" if strategy.keeps_encoder else "streamed from the host"))
    if strategy.recomputed:
        some = f" in {strategy.recomputed} of {blocks} blocks" * (strategy.recomputed < blocks)
        words.append(f"activation checkpointing{some}{' with offload' * strategy.offloads_activations}")
    return ", ".join(words)


def memory_text(plan: Plan) -> str:
    device = "card" if plan.hardware.gpu_bytes else "rank"
    return f"{gib(plan.memory.device_bytes)} of tensors on a {device}, {gib(plan.memory.host_bytes)} on the host"


def as_rows(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10} {text}" for label, text in rows)
