"""Text recognition: the characters in a picture of one line."""
