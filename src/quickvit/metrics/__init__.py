"""How well probabilities match labels. Nothing here imports torch."""
