"""Commands as stages over a work directory. Its interface is the command line."""

__all__: list[str] = []
