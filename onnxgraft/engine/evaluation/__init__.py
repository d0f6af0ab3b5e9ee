"""What compiled rules compute with: their context, values and views of nodes."""
