"""A plan in words, the same before a run as in `finetune plan`."""

from finetune.errors import counted
from finetune.models.quantized import not_quantized_note
from finetune.planner.plan import Plan
from finetune.runtime.hardware import gib


def precision_text(plan: Plan) -> str:
    quantize = plan.outline.recipe.model.quantize
    return plan.precision + f", {counted(len(plan.outline.quantized), 'linear layer')} in {quantize}" * bool(quantize)


def quantization_notes(plan: Plan) -> list[str]:
    outline, notes = plan.outline, []
    if outline.not_quantized:
        notes.append(not_quantized_note(outline.recipe.model.quantize, outline.not_quantized))
    if outline.recipe.model.quantize and plan.anatomy.has_experts:
        notes.append("The routed experts are not linear layers, and are not quantized.")
    return notes


def steps_text(plan: Plan) -> str:
    outline = plan.outline
    passes = f"packed into passes of {plan.tactics.pass_tokens:,} tokens" if outline.packs else "one in each pass"
    batch = counted(outline.recipe.train.batch_size, outline.data.train.unit)
    return f"{outline.total_steps:,}, each with up to {batch}, {passes}"


def ranks_text(plan: Plan) -> str:
    zero, tactics, blocks = plan.outline.zero, plan.tactics, len(plan.anatomy.recomputable)
    words = [f"{plan.hardware.ranks} on {'cuda' if plan.hardware.card_bytes else 'cpu'}", f"ZeRO-{zero.stage}"]
    for what, name in (("optimizer", "optimizer"), ("param", "weights")):
        if device := zero.offload(what):
            words.append(f"{name} on {'NVMe' if device == 'nvme' else 'CPU'}")
    if tactics.keeps_gathered and plan.hardware.ranks > 1:
        words.append("weights kept gathered")
    if plan.hardware.card_bytes and plan.anatomy.stages and plan.workload.most_in_a_step[1]:
        words.append("vision encoder " + ("on the GPU" if tactics.keeps_encoder else "streamed from the host"))
    if tactics.recomputed:
        some = f" in {tactics.recomputed} of {blocks} blocks" * (tactics.recomputed < blocks)
        words.append(f"activation checkpointing{some}{' with offload' * tactics.offloads_activations}")
    return ", ".join(words)


def memory_text(plan: Plan) -> str:
    device = "card" if plan.hardware.card_bytes else "rank"
    return f"{gib(plan.memory.device_bytes)} of tensors on a {device}, {gib(plan.memory.host_bytes)} on the host"


def as_rows(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10} {text}" for label, text in rows)
