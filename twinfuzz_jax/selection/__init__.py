"""Choosing among cases."""

__all__: list[str] = []
