"""Things that run models: in this process, or in a worker."""
