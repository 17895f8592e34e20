"""Reads the classes of pictures from CSV and TSV tables."""
