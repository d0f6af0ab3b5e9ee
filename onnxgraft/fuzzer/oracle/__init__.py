"""Decides whether a rewritten model is equivalent to its original."""
