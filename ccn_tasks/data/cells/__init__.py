"""Parsing cells as numbers, dates and labels, and matching names despite differences in spelling."""
