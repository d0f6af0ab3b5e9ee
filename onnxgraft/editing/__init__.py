"""Edits that change the interface of a model, each with its own verification."""
