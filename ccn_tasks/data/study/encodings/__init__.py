"""Turning covariates into features."""
