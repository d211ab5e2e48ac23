"""`make bench`: onnxport beside its peers. Each module's `run(folder)` returns its section of the page."""
