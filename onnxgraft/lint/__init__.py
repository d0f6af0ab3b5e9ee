"""The checks of `rules check` and the language server, for packs that load. `optimize` imports none of this."""
