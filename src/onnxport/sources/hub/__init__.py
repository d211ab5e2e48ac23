"""A transformers, timm or sentence-transformers model as a source. Their libraries are imported on use."""
