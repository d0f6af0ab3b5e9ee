"""Input sets for verification: generated from the graph, or supplied by the user."""
