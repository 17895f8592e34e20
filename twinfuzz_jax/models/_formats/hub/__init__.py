"""Checkpoints of timm and transformers."""
