"""The fit for a treatment that is an amount (a dose). Means are predicted at knots, which take the place of arms."""
