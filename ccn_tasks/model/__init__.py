"""Distributions, networks, losses and training."""
