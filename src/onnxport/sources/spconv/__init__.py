"""A PyTorch module with spconv layers as a source, live or through `file.py:factory`. torch is imported on use."""
