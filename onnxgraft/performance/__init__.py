"""Static summaries and run-time measurements of models."""
