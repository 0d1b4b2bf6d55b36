"""The kinds of sparse network that an ensemble may hold, one file each."""
