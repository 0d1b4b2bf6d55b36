"""What was seen of the outcome: its value, a time that may be censored, or such a time with late entry."""
