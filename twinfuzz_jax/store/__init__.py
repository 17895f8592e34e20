"""What a work directory holds. The files are public; this code is not."""

__all__: list[str] = []
