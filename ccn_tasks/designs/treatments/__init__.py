"""The kinds of treatment: one of several arms, an offer that may be turned down, or a dose."""
