"""Tools for rule authors: search, explanation, scaffolding and rule tests."""
