"""Compiles patterns and expressions to closures, and indexes rules by what they can match."""
