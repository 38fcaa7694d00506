"""A published model: its family, config and chat format, and the way to build it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from finetune.chat.processor import Processor
from finetune.config.schema import ModelSection
from finetune.distributed.zero.slices import fill, fill_together, lend
from finetune.models.family import Family
from finetune.models.locate import model_folder, weight_files
from finetune.models.registry import find_family
from finetune.models.weights import ModelWeights, StoredWeights, plain_name
from finetune.storage.tensors import TensorSource, read_whole


@dataclass(frozen=True)
class Pretrained:
    path: str
    folder: Path
    family: Family
    config: PreTrainedConfig
    processor: Processor

    @classmethod
    def open(cls, section: ModelSection) -> "Pretrained":
        """Needs the config and the tokenizer, not the weights."""
        folder = model_folder(section.path)
        family = find_family(folder, section)
        config = family.load_config(folder)
        processor = family.load_processor(folder, config, section)
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        return cls(section.path, folder, family, config, replace(processor, context=context))

    @property
    def stated_dtype(self) -> torch.dtype:
        """What the config says that the weights are stored in."""
        stated = self.config.dtype or self.config.get_text_config().dtype
        return stated if isinstance(stated, torch.dtype) else torch.bfloat16

    def construct(self, dtype: torch.dtype) -> PreTrainedModel:
        """The modules, with weights that nothing has written to yet."""
        with no_init_weights():
            model = self.family.construct(copy.deepcopy(self.config), dtype)
        model.tie_weights()
        return model

    def meta_model(self) -> PreTrainedModel:
        """Names and shapes only, on the meta device."""
        with torch.device("meta"):
            model = self.construct(torch.float32)
        # A folder's own code is built on the host. `Module.to` would undo its ties.
        moved = {p: nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters() if not p.is_meta}
        for module in model.modules():
            module._parameters.update({name: moved.get(p, p) for name, p in module._parameters.items()})
        return model

    def weights(self, meta_model: PreTrainedModel) -> ModelWeights:
        stored = StoredWeights(self.folder, weight_files(self.path, self.folder))
        layers = self.config.get_text_config().num_hidden_layers if self.family.has_prediction_layers else None
        return ModelWeights(stored, meta_model, layers)


def load_values(
    model: nn.Module,
    sources: Sequence[TensorSource],
    dtype: torch.dtype,
    device: torch.device,
    mapped: ModelWeights | None = None,
    *,
    together: bool = False,
) -> None:
    """Fill each tensor from the first source that has it. A rank reads only the range that it holds.

    Frozen slices stay in the files of `mapped`, if those have them in `dtype`. `together` says that all ranks are
    loading the same model, and so can share the reading of parameters that each holds whole.
    """
    pending = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    for name, parameter in list(pending.items()):
        is_mappable = mapped and not parameter.requires_grad and mapped.can_view(name, dtype)
        if mapped and is_mappable and lend(parameter, partial(mapped.view, name)):
            del pending[name]
    for source in sources:
        # In the files' own order, which keeps the reads sequential.
        for name in source.specs:
            if name in pending:
                (fill_together if together else fill)(pending.pop(name), partial(source.read, name), dtype, device)
    if pending:
        raise RuntimeError(f"no values for {', '.join(pending)}")
    for name, buffer in list(model.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        stored = next(
            (read_whole(source, plain) for source in sources if (plain := plain_name(name)) in source.specs), buffer
        )
        setattr(model.get_submodule(owner), attribute, stored.to(buffer.dtype).to(device))
    # Older code keeps tensors, such as a mask, in plain attributes.
    for attributes in map(vars, model.modules()):
        attributes.update({name: value.to(device) for name, value in attributes.items() if type(value) is torch.Tensor})
