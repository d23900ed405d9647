"""`tools.py audit`: finds the labels and the photos that deserve a second look."""
