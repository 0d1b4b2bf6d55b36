"""The stages of a training run, as plain functions from files to files. DVC and Prefect both call them.

A stage's result goes stale with the code that its module imports, so each imports only what it needs.
"""

STAGES = ("validate", "prepare", "train", "evaluate", "export", "score")
