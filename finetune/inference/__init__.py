"""Generating and evaluating, on one device or several. Nothing here imports DeepSpeed."""
