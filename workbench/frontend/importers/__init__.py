"""Brings PyTorch programs and ONNX graphs down to a small core of Relax operators."""
