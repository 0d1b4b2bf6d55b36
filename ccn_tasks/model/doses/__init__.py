"""The fit for a treatment that is an amount. It has knots where another fit has arms."""
