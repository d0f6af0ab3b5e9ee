"""Derives the operators of a profile from a vendor's kernel tables."""
