"""FP8 checkpoints: what their config says (`scheme`), their tensors (`files`), and their form in memory (`layout`)."""
