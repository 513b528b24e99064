"""The compiler's passes. `compiler/pipelines.py` names them and puts them in order."""
