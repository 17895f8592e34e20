"""Reads a folder of pictures by its splits, domains and classes."""
