"""Refusing to continue a run with something else than it began with."""

from pathlib import Path

from finetune.checkpoint.manifest import Adapter, Identity
from finetune.checkpoint.shards import Checkpoint
from finetune.errors import UserError, listing

_ADAPTER_SETTINGS = {"r": "lora.rank", "lora_alpha": "lora.alpha"}


def check_resumable(checkpoint: Checkpoint, now: Identity, run: Path) -> None:
    then = checkpoint.manifest.identity
    changes = [*_base_changes(then, now), *_data_changes(checkpoint, now), *_tuning_changes(then, now)]
    for key, was, is_now in (
        ("train.objective", then.objective, now.objective),
        ("model.quantize", then.quantize, now.quantize),
    ):
        changes += [f"{key}: it was {was or 'unset'}, and is {is_now or 'unset'}"] * (was != is_now)
    if not changes:
        return
    onward = "lora.init_from" if then.adapter else "model.path"
    raise UserError(
        f"{run} holds a run at step {checkpoint.manifest.progress.step} that this recipe cannot continue:\n"
        f"{listing(changes)}\n"
        "Undo that, or take one of two ways on. To start afresh, set output.dir to a new folder. To build on these "
        f"weights, run `finetune export {run} --out DIR`, then train into a new folder with {onward}=DIR."
        + ("" if then.adapter else " (lora.init_from does the same for an adapter.)")
    )


def _base_changes(then: Identity, now: Identity) -> list[str]:
    if then.base.fingerprint == now.base.fingerprint:
        return []
    return [
        f"the base model: model.path ({now.base.path}) has other weights or another config than {then.base.path} had"
    ]


def _data_changes(checkpoint: Checkpoint, now: Identity) -> list[str]:
    then = checkpoint.manifest.identity.data
    changes = [
        f"train.{key}, which orders the data: it was {getattr(then, key)}, and is {getattr(now.data, key)}"
        for key in ("batch_size", "seed")
        if getattr(then, key) != getattr(now.data, key)
    ]
    if then.fingerprint != now.data.fingerprint:
        source = checkpoint.manifest.recipe["data"]
        changes.append(
            f"the data: data.train gives other tokens or images ({now.data.conversations:,} conversations) than "
            f"{source['train']} did ({then.conversations:,}, with data.max_length {source['max_length']})"
        )
    return changes


def _tuning_changes(then: Identity, now: Identity) -> list[str]:
    changes = _adapter_changes(then.adapter, now.adapter) if then.adapter and now.adapter else []
    for wording, names in (
        ("no longer trained", then.tensors.keys() - now.tensors.keys()),
        ("newly trained", now.tensors.keys() - then.tensors.keys()),
    ):
        if names:
            changes.append(f"tune or lora.targets: {len(names)} tensors are {wording}, such as {min(names)}")
    same_scales = (then.adapter and then.adapter.scales) == (now.adapter and now.adapter.scales)
    if (
        not changes
        and then.base.fingerprint == now.base.fingerprint
        and (then.tensors != now.tensors or not same_scales)
    ):
        changes.append("the adapter's shape: some layers have another rank or scale")
    return changes


def _adapter_changes(then: Adapter, now: Adapter) -> list[str]:
    return [
        f"the adapter's shape: {setting} was {then.config.get(key)}, and is {now.config.get(key)}"
        for key, setting in _ADAPTER_SETTINGS.items()
        if then.config.get(key) != now.config.get(key)
    ]
