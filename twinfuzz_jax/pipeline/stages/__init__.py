"""The stages that commands are made of."""
