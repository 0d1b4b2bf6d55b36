"""The IHDP and EDU benchmarks of the CCN paper (Zhou et al., 2022), with true distributions, metrics and figures."""
