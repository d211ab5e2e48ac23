"""PyTorch as a source: a live module, `file.py:factory` or a .pt2 file. torch is imported on use."""
