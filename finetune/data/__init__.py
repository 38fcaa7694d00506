"""This package turns the user's data files into the batches of each step.

1. `sources` finds the files, and `rows` reads their rows, with `readers/` for containers and `formats/` for layouts.
2. `tokenizing` makes token ids and labels of each row, and `cache` stores them. `prepare` drives this for a recipe.
3. `dataset`, `sampler`, `packing` and `loader` pick the conversations of each step, and pack them into micro-batches.
"""
