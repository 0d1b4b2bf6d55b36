"""Policies to compare with the learned one, and the choice of which to recommend."""
