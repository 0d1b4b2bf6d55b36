"""Metrics with and without the truth, figures and the report."""
