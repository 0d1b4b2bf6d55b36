"""How the outcome was observed: exactly, as a right-censored time, or as such a time with late entry."""
