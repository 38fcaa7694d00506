"""From a file of conversations to the batches of each step."""
