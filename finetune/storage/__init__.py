"""Files: text in any common encoding, tensors by range, and writes that survive a crash."""
