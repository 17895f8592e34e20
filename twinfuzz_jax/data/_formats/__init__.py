"""Recognises a data set's format, and reads arrays and TFDS folders."""
