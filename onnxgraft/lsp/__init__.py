"""The language server. Only `server` imports pygls."""
