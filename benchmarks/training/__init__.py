"""The shipped warm-start models: `collect` measures their data, and `validate` tests what it teaches."""
