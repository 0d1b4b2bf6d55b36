"""The stacks for the propensity, the outcome and the effects, and the teacher that joins them."""
