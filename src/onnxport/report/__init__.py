"""What people read, drawn from the manifest alone."""
