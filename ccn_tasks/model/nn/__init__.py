"""The networks: what a bundle holds, and the losses and the optimiser that train them."""
