"""Runs a graph of PyTorch's operators in JAX.

The readers of `.pt2` and of ONNX files both translate into such a graph.
"""
