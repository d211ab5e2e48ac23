"""What a model does around its networks: ports, processing steps, loops and state."""
