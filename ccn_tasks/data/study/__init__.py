"""A study's roles, arms, splits, leaks and encoding."""
