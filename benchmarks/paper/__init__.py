"""The stages of paper/dvc.yaml, which repeat the experiments of Zhou, Carson and Carlson (2022)."""
