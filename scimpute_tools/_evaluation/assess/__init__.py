"""Judging a method by what it does with hidden values, and with genes that are pure noise."""
