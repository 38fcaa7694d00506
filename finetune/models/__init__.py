"""Models: their families, their weights, LoRA and quantization.

Only the folders `chatglm/` and `hf/` know one family from another. All other code goes through a `Family` record.
"""
