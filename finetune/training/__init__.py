"""Putting a run together, and the one loop."""
