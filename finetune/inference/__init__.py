"""Inference: loading a model or an adapter, generation, chat and tensor parallelism."""
