"""Lets LLaMA-Factory start on CPU ranks. Python imports this at the start of each process in the peer's environment."""

import os

if "LOCAL_RANK" in os.environ:
    import accelerate.state
    import transformers.training_args

    accelerate.state.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
