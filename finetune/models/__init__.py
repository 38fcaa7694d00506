"""Model families, their weights and LoRA. Only this package knows one family from another."""
