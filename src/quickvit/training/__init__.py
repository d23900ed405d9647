"""Fitting a model to photos. Read loop.py first."""
