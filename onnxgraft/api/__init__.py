"""The public functions, and what spans the layers."""
