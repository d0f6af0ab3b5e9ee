"""The interface of a language model that generates tokens, and the graph edits that change it."""
