"""What a run will need, and the fastest settings that fit. It needs no weights and no GPU."""
