"""Policies to set beside ours, and which to recommend."""
