"""Scripts and flagfiles behind the docs' figures. Run them from the project's root."""

import pathlib

RESULTS = pathlib.Path(__file__).with_name("results")
