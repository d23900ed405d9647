"""`tools.py sweep`: trains cheaper variants of one recipe, and compares them."""
