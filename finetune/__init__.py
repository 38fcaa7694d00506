"""Fine-tune GLM and GLM-4V models with DeepSpeed ZeRO-3."""

__version__ = "0.1.0"
