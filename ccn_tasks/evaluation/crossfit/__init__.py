"""Predicting each row with a model that was trained without it."""
