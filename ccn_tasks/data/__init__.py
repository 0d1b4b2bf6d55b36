"""Reading tables, column roles, encoding, validation and the two benchmarks."""
