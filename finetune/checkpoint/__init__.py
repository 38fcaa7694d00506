"""Partitioned checkpoints, and the adapters and models made from them."""
