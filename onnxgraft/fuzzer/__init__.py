"""Tests a rule on graphs that are generated from its own pattern.

`generation` turns a sequence of choices into a model, and `strategies` lets Hypothesis draw and shrink those choices.
`search` finds models on which the rule fires, `oracle` checks each rewrite, and `campaign` runs one rule's whole test.
"""
