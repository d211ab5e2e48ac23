"""Embeddings: a vector for each input, whose direction says which inputs are alike."""
