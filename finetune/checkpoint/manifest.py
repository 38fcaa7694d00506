"""`manifest.json`: what a checkpoint holds, and what it belongs to. `docs/checkpoints.md` describes the format."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from finetune.errors import UserError
from finetune.storage.digests import json_digest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, cut or altered."""


class Base(BaseModel):
    path: str
    fingerprint: str
    stored_as: dict[str, list[str]]
    """The names in the base's files, for each tensor that the model calls otherwise."""
    chat_template: str | None = None
    """The one that `model.chat_template` put in place of the base's."""


class Data(BaseModel):
    fingerprint: str
    conversations: int
    batch_size: int
    seed: int


class AdaptedParameter(BaseModel):
    name: str
    experts: int


class Adapter(BaseModel):
    config: dict[str, Any]
    """peft's `adapter_config.json`."""
    scales: dict[str, float]
    """The factor on B @ A in each LoRA layer."""
    transposed: list[str]
    """The LoRA layers whose base weight is stored as [in, out]."""
    parameters: dict[str, AdaptedParameter] = {}
    """The LoRA layers that adapt a bare parameter, such as fused experts, and not their own weight."""
    saved: dict[str, str] = {}
    """The tensors of `modules_to_save`, each with the name that it is trained under. Tied ones share a name."""

    def weight_of(self, module: str) -> str:
        return self.parameters[module].name if module in self.parameters else f"{module}.weight"


class Identity(BaseModel):
    """What must stay the same for a run to go on."""

    base: Base
    data: Data
    adapter: Adapter | None
    tensors: dict[str, tuple[int, ...]]
    """The shape of each trained tensor."""
    objective: str = "sft"
    quantize: str | None = None
    first_adapter: str | None = None
    """Under DPO, the fingerprint that `lora.init_from` had when the run began."""


class Schedule(BaseModel):
    name: str
    learning_rate: float
    warmup_steps: int
    total_steps: int


class Best(BaseModel):
    """The evaluation that was best by `train.best_metric`."""

    metric: str
    data: str
    """The fingerprint of the evaluation data."""
    step: int
    value: float
    loss: float | None = None
    """It breaks a tie."""
    evaluations_since: int = 0


class Progress(BaseModel):
    step: int
    updates: int
    """Steps that were not skipped: AdamW's own count."""
    skipped_in_a_row: int
    epoch: int
    conversations_into_epoch: int
    schedule: Schedule
    precision: str
    loss_scaler: dict[str, float] | None
    metrics: dict[str, Any]
    """This step's line of `metrics.jsonl`."""
    best: Best | None = None


class Shard(BaseModel):
    bytes: int
    sha256: str
    ranges: dict[str, tuple[int, int]]
    """The flat elements, from and up to, that the file holds of each tensor."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    identity: Identity
    progress: Progress
    recipe: dict[str, Any]
    files: dict[str, Shard]

    def write(self, folder: Path) -> None:
        content = self.model_dump(mode="json")
        (folder / MANIFEST).write_text(json.dumps(content | {"sha256": json_digest(content)}), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            intact = content.pop("sha256") == json_digest(content)
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path} is missing") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{path} is cut or altered: it cannot be read") from error
        if not intact:
            raise DamagedCheckpoint(f"{path} is altered: its checksum does not match")
        if content.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {content['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade glm-finetune."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise DamagedCheckpoint(f"{path} is not a checkpoint's manifest") from error
