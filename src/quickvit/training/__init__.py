"""Fitting a model to photos."""
