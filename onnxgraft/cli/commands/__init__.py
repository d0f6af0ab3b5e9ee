"""The commands. Each imports the API when it runs, so that `--help` starts quickly."""
