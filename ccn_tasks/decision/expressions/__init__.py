"""The language of utilities, costs and tests, and what an expression makes of a distribution."""
