"""Refusing tables that would give a wrong answer in silence."""
