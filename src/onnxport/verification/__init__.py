"""Comparing candidates with the source, and saying what that shows."""
