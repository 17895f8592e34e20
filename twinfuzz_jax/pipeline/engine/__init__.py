"""Runs stages once each: their keys, their reuse and their checkpoints."""
