"""Unattended running: the bundle store, promotion, the inbox and monitoring."""
