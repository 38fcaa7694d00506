"""A model folder's own Python code, which runs only under `model.trust_remote_code`."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from finetune.chat.processor import Processor
from finetune.config.schema import ModelSection
from finetune.data.batch import MicroBatch
from finetune.distributed.hardware import is_out_of_memory
from finetune.errors import FinetuneError, UserError
from finetune.models.family import Family

# What every config had in 2024, and code of that time reads.
_OLD_DEFAULTS = {
    "max_length": 20,
    "min_length": 0,
    "do_sample": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "use_cache": True,
    "use_return_dict": True,
    "torchscript": False,
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}


def with_remote_code(family: Family, folder: Path, auto_map: dict[str, str]) -> Family:
    """The family's tokenizer, chat format and parts, around the folder's classes."""
    advice = "Fix the code"
    if family.verified:
        advice += f", or remove model.trust_remote_code to use the built-in {family.name} implementation"
    explained = partial(_explained, folder, advice)

    def load_class(*kinds: str) -> Any:
        reference = next(auto_map[kind] for kind in kinds if kind in auto_map)
        # Published configs may name the repository too, but the code that the user means is in this folder.
        return get_class_from_dynamic_module(reference.rpartition("--")[2], folder)

    def load_config(_folder: Path) -> PreTrainedConfig:
        with explained():
            config = (load_class("AutoConfig") if "AutoConfig" in auto_map else AutoConfig).from_pretrained(folder)
            # Imported now: under `zero.Init`, an import may meet torch's patched constructors.
            load_class("AutoModelForCausalLM", "AutoModel")
        sizes = {"num_hidden_layers": "num_layers", "max_position_embeddings": "seq_length"}
        known = {new: getattr(config, old) for new, old in sizes.items() if hasattr(config, old)}
        vars(config).update({key: value for key, value in (_OLD_DEFAULTS | known).items() if not hasattr(config, key)})
        return config

    def load_processor(_folder: Path, config: PreTrainedConfig, section: ModelSection) -> Processor:
        return replace(family.load_processor(folder, config, section), images=None)

    def construct(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
        with explained(), off_the_meta_device():
            model_class = load_class("AutoModelForCausalLM", "AutoModel")
            # Once this listed the heads. transformers now wants each with its source, and fails on a list.
            if isinstance(model_class._tied_weights_keys, list):
                model_class._tied_weights_keys = {}
            model = model_class._from_config(config, dtype=dtype)
            _complete(model)
        return model

    def logits(model: PreTrainedModel, batch: MicroBatch) -> torch.Tensor:
        options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        with explained():
            output = model(input_ids=batch.input_ids[None], **options)
            return (
                output["logits"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
            )[0]

    return replace(
        family,
        name=f"{family.name}, from its own code",
        load_config=load_config,
        load_processor=load_processor,
        construct=construct,
        remote_logits=logits,
        supports_kv_cache=lambda _model: False,
        enable_packing=lambda _config, _max_length: False,
        encoder_stages=lambda _config: (),
        verified=True,
    )


def _complete(model: PreTrainedModel) -> None:
    """Give this one model what transformers now expects of any."""
    if not hasattr(model, "all_tied_weights_keys"):
        model.all_tied_weights_keys = {}
    # A buffer that the files lack keeps what the constructor computed.
    model._keys_to_ignore_on_load_missing = [".*"]
    if model.get_output_embeddings() is None:
        heads = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        rows = model.get_input_embeddings().num_embeddings
        if heads := [name for name in heads if model.get_submodule(name).out_features == rows]:
            model.get_output_embeddings = partial(model.get_submodule, heads[-1])
    if model.config.tie_word_embeddings and (head := model.get_output_embeddings()):
        head.weight = model.get_input_embeddings().weight


@contextmanager
def _explained(folder: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, FinetuneError) or is_out_of_memory(error):
            raise
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if "transformers_modules" in frame.filename
        ]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        raise UserError(f"The code in {folder} fails{place}: {type(error).__name__}: {error}\n{advice}.") from error


_CPU = torch.device("cpu")


def _is_meta(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "meta"


class _OnHost(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        # `with torch.device("meta")` has its turn after us, and fills in a device that is still unset.
        if _is_meta(kwargs.get("device")) or (func in _device_constructors() and kwargs.get("device") is None):
            kwargs["device"] = _CPU
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = [_CPU if _is_meta(argument) else argument for argument in args]
        return func(*args, **kwargs)


@contextmanager
def off_the_meta_device() -> Iterator[None]:
    to_empty = nn.Module.to_empty
    # `skip_init` ends with this call, which would replace computed buffers with empty ones.
    nn.Module.to_empty = lambda self, **_options: self  # type: ignore[method-assign]
    try:
        with _OnHost():
            yield
    finally:
        nn.Module.to_empty = to_empty  # type: ignore[method-assign]
