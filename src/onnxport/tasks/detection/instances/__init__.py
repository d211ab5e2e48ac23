"""The task of instance segmentation, on top of detection."""
