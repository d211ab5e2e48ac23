"""Text detection: a quadrilateral around each line of text in a picture."""
