"""Loads, checks, caches and selects from rule packs and target profiles."""
