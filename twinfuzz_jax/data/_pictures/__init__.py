"""Decodes and resizes pictures, into a cache."""
