"""What an outcome can be, and its distribution. Nothing here imports torch."""
