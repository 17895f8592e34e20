"""What every layer runs on: chunks and devices, resuming and progress."""

__all__: list[str] = []
