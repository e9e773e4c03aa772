"""The shipped warm-start models: `collect` measures their data, `ship` trains them, `validate` tests them."""
