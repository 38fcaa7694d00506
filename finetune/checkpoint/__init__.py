"""Saves and resumes sharded checkpoints, and exports adapters and merged models from them.

A checkpoint is a manifest (`manifest.py`) and one file of tensors for each rank (`shards.py`). `store.py` saves and
finds the checkpoints in a run folder (`run_folder.py`), and `resume.py` decides whether a recipe may continue one.
"""
