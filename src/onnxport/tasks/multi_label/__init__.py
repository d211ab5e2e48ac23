"""Multi-label classification: a logit for each class, and every class whose sigmoid is above 0.5 is in the answer."""
