"""Estimates for a censored time to an event."""
