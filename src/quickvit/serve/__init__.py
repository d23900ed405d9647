"""`tools.py serve`: a model behind a web page and an HTTP endpoint."""
