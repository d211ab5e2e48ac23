"""MMSegmentation as a source: a checkpoint with its config inside, or a config with `--checkpoint`."""
