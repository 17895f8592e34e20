"""The report page and the closing table, both made from `results.json`."""

__all__: list[str] = []
