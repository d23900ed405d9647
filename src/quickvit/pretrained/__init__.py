"""Pretrained weights: finding them, and reading other libraries' layouts."""
