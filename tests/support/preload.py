"""What the fork server does once, so that no rank has to."""

import gc
from functools import cache

import cpuinfo
import deepspeed.runtime.zero.muon.muon_optimizer
import deepspeed.runtime.zero.stage3
import deepspeed.runtime.zero.stage_1_and_2  # noqa: F401
import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import rouge_score.rouge_scorer  # noqa: F401
import torch.distributed.tensor.parallel  # noqa: F401
from transformers import AutoTokenizer  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import finetune.cli.rank
import finetune.inference.tensor_parallel
import finetune.training.run  # noqa: F401

get_checkpoint_conversion_mapping("legacy")
# DeepSpeed asks twice in each process, and each answer takes over a second.
cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)
cpuinfo.get_cpu_info()
gc.freeze()
