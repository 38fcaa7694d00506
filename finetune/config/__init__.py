"""Recipes and DeepSpeed files. Nothing here imports torch, so a mistake is reported at once."""
