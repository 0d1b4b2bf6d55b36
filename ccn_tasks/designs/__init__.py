"""A study's design, as three independent choices: the treatment, the response and the identification."""
