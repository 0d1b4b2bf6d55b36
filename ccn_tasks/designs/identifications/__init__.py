"""Why the arms can be compared: by covariates, randomisation, recorded propensities, or within clusters."""
