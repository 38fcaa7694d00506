"""From hidden states to a loss."""
