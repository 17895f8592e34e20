"""Flax modules and plain JAX functions."""
