"""ONNX's operators as PyTorch functions. Run on real tensors they evaluate a graph, and under the tracer import it."""
