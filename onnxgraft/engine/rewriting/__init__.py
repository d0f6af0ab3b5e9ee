"""Builds replacements, checks them, and edits the graph."""
