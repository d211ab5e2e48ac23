"""The task of oriented detection, on top of detection."""
