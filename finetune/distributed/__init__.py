"""This package starts and stops ranks, describes their devices, and wraps the DeepSpeed engine."""
