"""Graph rewrites, one a file, and the helpers that they share."""
