"""Changes static input dimensions, and repairs the constants that depend on them."""
