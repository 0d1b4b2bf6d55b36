"""The stages of a training run, DVC, and the Prefect server that runs them."""
