"""The only code that touches DeepSpeed's private attributes."""
