"""The training rows, their features and their weights."""
