"""Model exports, tool runners and reporting that the benchmark commands share."""
