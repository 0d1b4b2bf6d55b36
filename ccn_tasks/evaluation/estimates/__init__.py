"""Estimates of policy values, effects and calibration, with their intervals."""
