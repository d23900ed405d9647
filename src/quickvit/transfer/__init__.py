"""Adapting pretrained weights to new classes."""
