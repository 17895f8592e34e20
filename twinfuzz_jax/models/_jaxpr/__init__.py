"""Traces a model, and rewrites its program to use the fast kernels."""
