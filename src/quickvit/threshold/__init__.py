"""`tools.py threshold`: catches a chosen share of one class."""
