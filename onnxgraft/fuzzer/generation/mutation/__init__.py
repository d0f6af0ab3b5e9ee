"""Mutates generated graphs."""
