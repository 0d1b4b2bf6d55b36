"""The paper's benchmarks, IHDP and EDU, with their true distributions, metrics and figures."""
