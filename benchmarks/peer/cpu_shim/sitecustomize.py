"""Lets LLaMA-Factory start on CPU ranks. Python imports this at start-up when this folder is on PYTHONPATH."""

import os

if "LOCAL_RANK" in os.environ:
    import accelerate.state
    import transformers.training_args

    accelerate.state.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
