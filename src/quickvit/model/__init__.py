"""The Vision Transformer. Read layers.py, then vit.py."""
