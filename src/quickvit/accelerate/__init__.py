"""`tools.py accelerate`: the fastest model that loses no more accuracy than the user allows."""
