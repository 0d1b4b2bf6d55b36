"""The whole fit, which joins a study's design to the parts of the model."""
