"""Generates models that match a rule's pattern."""
