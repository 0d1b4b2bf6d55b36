"""The expression language for utilities, costs and eligibility tests, and its evaluation on a distribution."""
