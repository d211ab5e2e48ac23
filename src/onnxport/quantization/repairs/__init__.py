"""Ways to make an integer build better. The quantiser keeps each one only if it helps on held-back samples."""
