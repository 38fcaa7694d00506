"""Models: their families, their weights, LoRA and quantization.

Only the folders `chatglm/` and `hf/` know one family from another. `registry.py` lists the families, and names the
models that have none. All other code goes through a `Family` record.
"""
