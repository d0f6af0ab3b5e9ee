"""Converts between model files, protos and the in-memory graph."""
