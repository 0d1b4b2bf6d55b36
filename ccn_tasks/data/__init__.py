"""Reading and writing tables, parsing their cells, validating them, and preparing them as a study."""
