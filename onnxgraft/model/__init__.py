"""The in-memory graph, and reading and writing model files."""
