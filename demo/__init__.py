"""`make sft`: a tiny GLM-4V learns to name coloured shapes, on two CPU ranks and with no download."""
