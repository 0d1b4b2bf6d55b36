"""Evaluating a policy without counterfactuals: cross-fitting, estimates and the report."""
