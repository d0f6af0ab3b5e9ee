"""Runs models and their fragments to measure statistics, errors and times."""
