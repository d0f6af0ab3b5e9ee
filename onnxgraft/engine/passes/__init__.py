"""The graph-wide passes."""
