"""The task of pose, on top of detection."""
