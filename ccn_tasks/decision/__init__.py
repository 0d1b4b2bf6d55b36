"""The utility language, expected utilities and allocation."""
