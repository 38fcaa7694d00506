"""What becomes of each key under `zero_optimization` in a DeepSpeed file: it is passed on, unused or refused.

The table repeats the keys of DeepSpeed's schema, because the file is checked before DeepSpeed is imported. A test
compares the two. A key that is not in the table is left for DeepSpeed to judge.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from finetune.errors import brief

_FLAG = TypeAdapter(bool)
_DEVICES = ("cpu", "nvme", "none")
_EXPECTED = {"flag": "true or false", "size": 'a number, or to "auto"'}


@dataclass(frozen=True)
class Key:
    """The rule for one key."""

    kind: Literal["flag", "size", "other"] = "other"
    stages: tuple[int, ...] = (2, 3)
    """The ZeRO stages at which the key has an effect."""
    devices: tuple[str, ...] = _DEVICES
    """For a key of an offload section, the devices with which it has an effect."""
    refusal: str = ""
    """Why a run cannot have the key, unless it is a flag with the value `harmless`."""
    harmless: bool = False
    least: int = 0
    """The smallest size that works."""


_UNUSED = Key(stages=())
_OFFLOADED, _NVME = ("cpu", "nvme"), ("nvme",)
QUANTIZING_KEYS = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients")
"""The flags of ZeRO++ that round weights or gradients. They need DeepSpeed's quantizer extension."""
KEYS = {
    "stage": Key(),
    "contiguous_gradients": Key("flag"),
    "overlap_comm": Key("flag"),
    "reduce_scatter": Key("flag"),
    "reduce_bucket_size": Key("size", least=1),
    "allgather_bucket_size": Key("size", stages=(2,)),
    "use_multi_rank_bucket_allreduce": Key("flag", stages=(2,)),
    "retain_gpu_grad_partition_until_step": Key("flag", stages=(2,)),
    "ignore_unused_parameters": Key("flag", stages=(2,)),
    "parameter_alignment": Key("flag", stages=(2,)),
    "sub_group_size": Key("size", stages=(3,)),
    "stage3_prefetch_bucket_size": Key("size", stages=(3,)),
    "stage3_param_persistence_threshold": Key("size", stages=(3,)),
    "stage3_model_persistence_threshold": Key("size", stages=(3,)),
    "stage3_max_live_parameters": Key("size", stages=(3,)),
    "stage3_max_reuse_distance": Key("size", stages=(3,)),
    "stage3_module_granularity_threshold": Key("size", stages=(3,)),
    "stage3_use_all_reduce_for_fetch_params": Key("flag", stages=(3,)),
    "stage3_allgather_sequential": Key("flag", stages=(3,)),
    "zero_hpz_partition_size": Key("size", stages=(3,)),
    "memory_efficient_linear": Key("flag", stages=(3,)),
    "override_module_apply": Key("flag", stages=(3,)),
    "log_trace_cache_warnings": Key("flag", stages=(3,)),
    "enable_sanity_checks": Key("flag", stages=(3,)),
    "leaf_module": Key(stages=(3,)),
    **dict.fromkeys(QUANTIZING_KEYS, Key("flag", stages=(3,))),
    "offload_optimizer": Key(),
    "offload_optimizer.device": Key(),
    "offload_optimizer.pin_memory": Key("flag", devices=_OFFLOADED),
    "offload_optimizer.ratio": Key(stages=(3,), devices=_OFFLOADED),
    "offload_optimizer.nvme_path": Key(stages=(3,), devices=_NVME),
    "offload_optimizer.buffer_count": Key("size", stages=(3,), devices=_NVME, least=1),
    "offload_optimizer.fast_init": Key("flag", stages=(3,), devices=_NVME),
    "offload_optimizer.super_offload": Key("flag", stages=(3,), devices=("cpu",)),
    "offload_optimizer.cpuadam_cores_perc": Key(stages=(3,), devices=("cpu",)),
    "offload_param": Key(),
    "offload_param.device": Key(stages=(3,)),
    "offload_param.pin_memory": Key("flag", stages=(3,), devices=_OFFLOADED),
    "offload_param.nvme_path": Key(stages=(3,), devices=_NVME),
    "offload_param.buffer_count": Key("size", stages=(3,), devices=_NVME, least=1),
    "offload_param.buffer_size": Key("size", stages=(3,), devices=_NVME),
    "offload_param.max_in_cpu": Key("size", stages=(3,), devices=_NVME),
    # These concern DeepSpeed's own checkpoints, which a run neither writes nor reads.
    "stage3_gather_16bit_weights_on_model_save": _UNUSED,
    "stage3_gather_fp16_weights_on_model_save": _UNUSED,
    "load_from_fp32_weights": _UNUSED,
    "elastic_checkpoint": _UNUSED,
    "pipeline_loading_checkpoint": _UNUSED,
    # DeepSpeed itself never reads these.
    "allgather_partitions": _UNUSED,
    "cpu_offload_use_pin_memory": _UNUSED,
    # This belongs to an optimizer other than ours.
    "save_muon_momentum_buffer_in_memory": _UNUSED,
    # With round robin, DeepSpeed's map from tensors to its fp32 buffer is wrong, and checkpoints rely on that map.
    "round_robin_gradients": _UNUSED,
    # A checkpoint swaps in one group at a time, which the pipelined swapper's reads in flight do not allow.
    "offload_optimizer.pipeline_read": _UNUSED,
    "offload_optimizer.pipeline_write": _UNUSED,
    "legacy_stage1": Key("flag", refusal="DeepSpeed no longer has that implementation"),
    "compute_grad_norm": Key("flag", refusal="every step logs the gradient's norm, and clips by it", harmless=True),
    "zenflow": Key(refusal="ZenFlow delays the updates of most weights, which changes the loss"),
    "reflow": Key(refusal="Reflow accumulates gradients in 16 bits, so the loss would depend on the micro-batches"),
}
"""The keys by their usual names. DeepSpeed also takes most of those that begin with `stage3_` without that prefix."""
_ALIASES = {name.removeprefix("stage3_"): name for name in KEYS if name.startswith("stage3_") and "fp16" not in name}
# DeepSpeed's older flags, each with the section that it stands for.
_OFFLOAD_FLAGS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}


@dataclass
class ZeroSection:
    """The `zero_optimization` of a file, sorted by `read_zero_section`. Lists name keys as the file spells them."""

    stage: int
    settings: dict[str, Any] = field(default_factory=dict)
    """The keys that take effect, under their usual names, with sizes as integers and flags as booleans."""
    unused: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, name: str, spelling: str, value: Any, device: str = "none") -> None:
        """Sort one key. `name` is its name in `KEYS`, and `device` is that of its offload section."""
        key = KEYS.get(name, Key())
        if self.stage not in key.stages or device not in key.devices:
            self.unused.append(spelling)
            return
        try:
            value = _parsed(key, value)
        except (TypeError, ValueError, OverflowError):
            self.problems.append(f"{spelling} is {brief(value)}. Set it to {_EXPECTED[key.kind]}.")
            return
        section, _, last = name.partition(".") if name.startswith("offload_") and "." in name else ("", "", name)
        settings = self.settings.setdefault(section, {}) if section else self.settings
        if key.refusal and not (key.kind == "flag" and value == key.harmless):
            self.problems.append(f"remove {spelling}, because {key.refusal}.")
        elif key.kind == "size" and value < key.least:
            self.problems.append(f'{spelling} is {value}. Set it to {key.least} or more, or to "auto".')
        elif settings.setdefault(last, value) != value:
            alias = name.removeprefix("stage3_")
            self.problems.append(f"{name} and {alias} are one setting, but their values differ. Remove one of them.")

    def add_offload(self, name: str, section: dict[str, Any]) -> None:
        """Sort the keys of `offload_optimizer` or `offload_param`."""
        if (device := section.get("device", "none")) not in _DEVICES:
            self.problems.append(f'{name}.device is {brief(device)}. Set it to "cpu", "nvme" or "none".')
            return
        if (name, device, self.stage) == ("offload_optimizer", "nvme", 2):
            self.unused.append(f"{name}.device (stage 2 cannot swap to NVMe, so it offloads to host memory)")
            device = "cpu"
        for key, value in (section | {"device": device}).items():
            if (key, value) != ("device", "none"):
                self.add(f"{name}.{key}", f"{name}.{key}", value, device)

    def add_offload_flag(self, flag: str, value: Any) -> None:
        """Sort one of the older flags that offload to host memory."""
        try:
            if _FLAG.validate_python(value):
                self.add(f"{_OFFLOAD_FLAGS[flag]}.device", flag, "cpu")
        except ValueError:
            self.problems.append(f"{flag} is {brief(value)}. Set it to {_EXPECTED['flag']}.")


def read_zero_section(given: dict[str, Any]) -> ZeroSection:
    """Sort the keys of a `zero_optimization` whose stage is 2 or 3, and whose offload sections are JSON objects."""
    zero = ZeroSection(given["stage"])
    for spelling, value in given.items():
        if spelling in _OFFLOAD_FLAGS.values():
            zero.add_offload(spelling, value)
        elif spelling not in _OFFLOAD_FLAGS:
            zero.add(_ALIASES.get(spelling, spelling), spelling, value)
        elif _OFFLOAD_FLAGS[spelling] in given:
            zero.problems.append(f"remove {spelling}, because it is the older form of {_OFFLOAD_FLAGS[spelling]}.")
        else:
            zero.add_offload_flag(spelling, value)
    optimizer = zero.settings.get("offload_optimizer", {})
    if not optimizer.get("super_offload") and optimizer.pop("cpuadam_cores_perc", None) is not None:
        zero.unused.append("offload_optimizer.cpuadam_cores_perc")
    is_on_nvme = zero.settings.get("offload_param", {}).get("device") == "nvme"
    if is_on_nvme and zero.settings.get("zero_hpz_partition_size", 1) > 1:
        zero.problems.append(
            "remove zero_hpz_partition_size, because DeepSpeed cannot keep its second copy of the weights on NVMe."
        )
    return zero


def _parsed(key: Key, value: Any) -> Any:
    """Convert a value as DeepSpeed will, because the planner reads it first. A number or a flag may be in quotes."""
    if key.kind == "flag":
        return _FLAG.validate_python(value)
    return int(float(value)) if key.kind == "size" and type(value) is not int else value
