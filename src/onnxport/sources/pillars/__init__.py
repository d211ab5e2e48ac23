"""A checkpoint of a pillar detector as a source. It has no sparse layers, so it can go where those cannot."""
