"""The rules that a table must pass, with Great Expectations and without it."""
