"""One folder for each runtime that can be exported to."""
