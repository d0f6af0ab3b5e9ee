"""Chooses a lossy rule for each site of a model by measurement, within an error budget."""
