"""Why the arms can be compared: by covariates, by randomisation, by recorded chances, or within clusters."""
