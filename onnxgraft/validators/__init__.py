"""Runs the validators of a target, and enables the workarounds for their findings (autoconf)."""
