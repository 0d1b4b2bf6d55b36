"""What was given: one of several arms, an offer that may be turned down, or a dose."""
