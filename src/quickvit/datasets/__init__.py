"""`tools.py download`: public data sets, and the demo's drawings."""
