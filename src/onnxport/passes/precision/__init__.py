"""Changing a graph's number format, and measuring what that needs."""
