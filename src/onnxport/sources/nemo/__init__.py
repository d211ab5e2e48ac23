"""A NeMo speech model as a source. The graphs are built from its archive, with neither NeMo nor torch."""
