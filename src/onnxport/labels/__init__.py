"""Reading labels and class names as people have them, and matching labels with samples."""
