"""The warm-start model: its trees, its files and its training. `shipped/` has one for each cache mode."""
