"""Takes a model from its file to a verified result. `run.run_pipeline` shows the steps."""
