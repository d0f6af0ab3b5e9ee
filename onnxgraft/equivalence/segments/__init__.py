"""Cut two models at the values that they share, and compare the segments between those."""
