"""Processes, devices and the DeepSpeed engine."""
