"""Classification: a score for each class, of which the highest is the answer."""
