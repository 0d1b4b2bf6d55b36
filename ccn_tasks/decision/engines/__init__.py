"""Computing expected utilities, and how sure a decision is."""
