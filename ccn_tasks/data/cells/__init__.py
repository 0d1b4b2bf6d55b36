"""Cells as numbers, dates and labels, and names as people type them."""
