"""`verify --on` and `doctor --on`: a bundle on the user's own board."""
