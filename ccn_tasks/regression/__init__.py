"""Classical fits that start and check the networks. Nothing here imports torch."""
