"""What people read, drawn from the manifest and from the answers that the checks kept."""
