"""The dtype, shape and content rules, one module for each family of operators."""
