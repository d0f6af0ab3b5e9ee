"""The public functions that test rules."""
