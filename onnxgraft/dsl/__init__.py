"""The rule language: grammar, syntax tree, checker and printer. It does not depend on the graph classes."""
