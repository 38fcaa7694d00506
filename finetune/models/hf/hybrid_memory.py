"""The memory of the modules that only GLM-5.3-Flash has, and of its KV cache, for the planner."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from finetune.models.family import CacheShape, ModuleBytes
from finetune.models.hf.linear_attention import SEGMENT

_FP32 = 4
# The backward pass of a segment holds this many fp32 tensors of the size of its keys.
_SEGMENT_TENSORS = 58


def cache_shape(config: PreTrainedConfig) -> CacheShape:
    """Describe transformers' cache: latents and indexer keys in the sparse layers, and states in the linear ones."""
    linear = config.layer_types.count("linear_attention")
    channels = config.linear_num_heads * config.linear_head_dim
    state = channels * (config.linear_head_dim + 3 * config.linear_conv_kernel_dim)
    widths = [config.kv_lora_rank + config.index_head_dim] * (config.num_hidden_layers - linear)
    # The keys and the values are made together, and are each copied once.
    expanded = 2 * config.num_attention_heads * (config.qk_nope_head_dim + config.v_head_dim)
    return CacheShape(widths, config.qk_nope_head_dim, linear * state * _FP32, expanded)


def module_bytes(module: Any, itemsize: int) -> ModuleBytes | None:
    """Return the bytes that a module needs for each token, or None if it is of an ordinary kind."""
    match type(module).__name__:
        case "Glm5NextTextLinearAttention":
            return _linear_attention(module, itemsize)
        case "Glm5NextTextForgetGate":
            # These are its sigmoid and its output, and for the decay rate's gradient also the sigmoid's input.
            return ModuleBytes(saved=(2 + module.A_log.requires_grad) * module.qkv_dim * _FP32)
        case "Glm5NextTextHyperConnection":
            return _hyper_connection(module, itemsize)
        case "Glm5NextTextMLP" | "Glm5NextVisionMLP":
            # The gate and up projections are saved before and after their clamps, and the gate after its SiLU too.
            saved = (5 + _is_trained(module.down_proj)) * module.intermediate_size
            saved += module.hidden_size * _is_trained(module.gate_proj)
            return ModuleBytes(saved * itemsize, temporary=2 * module.intermediate_size * itemsize)
        case "Glm5NextTextTopkRouter":
            # ZeRO-3's linear function saves its input, here in fp32, even if the weight is frozen.
            return ModuleBytes(saved=module.hidden_dim * _FP32)
        case "Glm5NextTextIndexer" | "Glm5NextTextRMSNormGated":
            # The first runs without gradients, and the second inside a segment.
            return ModuleBytes()
    return None


def _linear_attention(module: Any, itemsize: int) -> ModuleBytes:
    """The queries, keys, values and output gate are saved. Their gradients, the decay's and the output's pile up."""
    width = module.qkv_dim
    saved = (4 + _is_trained(module.o_proj)) * width + module.hidden_size * _is_trained(module)
    return ModuleBytes(saved * itemsize, width * (4 * itemsize + _FP32), _SEGMENT_TENSORS * width * _FP32, SEGMENT)


def _hyper_connection(module: Any, itemsize: int) -> ModuleBytes:
    """The streams and the branch's output are saved. The backward pass normalizes the streams again, in fp32."""
    streams = module.fn.shape[1]
    # Each half of a Sinkhorn iteration saves the matrix and its sums.
    sinkhorn = 2 * module.hc_sinkhorn_iters * module.hc_mult * (module.hc_mult + 1) * _FP32
    return ModuleBytes((streams + streams // module.hc_mult) * itemsize + sinkhorn, temporary=4 * streams * _FP32)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
