"""Computing expected utilities, and the uncertainty of a decision."""
