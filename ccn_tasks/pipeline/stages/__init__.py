"""The stages of a training run, as plain functions from files to files. DVC and Prefect both call them.

A change to any code that a stage's module imports makes its result stale, so each imports only what it needs.
"""

STAGES = ("validate", "prepare", "train", "evaluate", "export", "score")
