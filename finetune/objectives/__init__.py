"""Training objectives, which turn the log-probabilities of tokens into a loss. `config/objectives.py` lists them."""
