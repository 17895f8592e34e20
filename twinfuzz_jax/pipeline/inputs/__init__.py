"""The data, models and methods that the settings name, opened and checked."""
