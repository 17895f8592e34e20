"""The formats that models come in, and go back to."""
