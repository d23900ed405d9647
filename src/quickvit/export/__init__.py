"""`tools.py export`: one ONNX file, checked against PyTorch."""
