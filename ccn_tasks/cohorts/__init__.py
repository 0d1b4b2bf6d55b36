"""Checking and scoring stored cohorts against a bundle."""
