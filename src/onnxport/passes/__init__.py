"""Graph rewrites, and the helpers that they share."""
