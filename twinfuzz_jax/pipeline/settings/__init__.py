"""The flags: their declarations, their values, and which of them a command inherits."""
