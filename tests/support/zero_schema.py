"""The keys of `zero_optimization` as DeepSpeed's own schema has them, each with a value that is not its default."""

from typing import get_args

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

# A flag needs no entry, because it is turned over. A new key of another type fails here until it is given a value.
VALUES = {
    "reduce_bucket_size": 700,
    "allgather_bucket_size": 900,
    "sub_group_size": 1100,
    "prefetch_bucket_size": 1300,
    "param_persistence_threshold": 40,
    "model_persistence_threshold": 100,
    "max_live_parameters": 0,
    "max_reuse_distance": 0,
    "module_granularity_threshold": 10**9,
    "zero_hpz_partition_size": 2,
    "zenflow": {},
    "reflow": {},
    "device": "cpu",
    "nvme_path": "swap",
    "buffer_count": 40,
    "buffer_size": 200_000,
    "max_in_cpu": 1000,
    "ratio": 0.5,
    "cpuadam_cores_perc": 0.5,
    "classes": ["Linear"],
    "names": ["model.transformer.encoder"],
    "name_suffixes": ["mlp", "encoder"],
}
SECTIONS = ("offload_optimizer", "offload_param", "leaf_module")


def _changed(name, field):
    return not field.default if bool in (field.annotation, *get_args(field.annotation)) else VALUES[name]


def _spellings():
    for name, field in DeepSpeedZeroConfig.model_fields.items():
        if name in SECTIONS:
            schema = next(iter(get_args(field.annotation)), field.annotation)
            for inner, inner_field in schema.model_fields.items():
                for spelling in filter(None, (inner, inner_field.alias)):
                    yield f"{name}.{spelling}", _changed(inner, inner_field)
        elif name != "stage":
            for spelling in filter(None, (name, field.alias)):
                yield spelling, _changed(name, field)


SPELLINGS = dict(_spellings())


def section_with(spelling, stage, device="cpu"):
    """A `zero_optimization` that sets one key. A key of an offload section comes with that section's device."""
    outer, _, inner = spelling.partition(".")
    if not inner:
        return {"stage": stage, outer: SPELLINGS[spelling]}
    return {"stage": stage, outer: {inner: SPELLINGS[spelling]} | ({"device": device} if "offload" in outer else {})}
