"""Reads and checks recipes and DeepSpeed files. Nothing here imports torch, so a mistake is reported at once.

`schema.py` lists the keys, `settings.py` reads them from YAML and the command line, and `recipe.py` checks them.
"""
