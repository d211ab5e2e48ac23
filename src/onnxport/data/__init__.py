"""The kinds of data that a model takes. Each has a reader, which reads a user's samples and generates its own."""
