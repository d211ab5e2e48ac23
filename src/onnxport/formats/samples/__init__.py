"""Samples: the user's files, and inputs that are generated when there are none."""
