"""Builds target profiles by running one-operator models on a real runtime."""
