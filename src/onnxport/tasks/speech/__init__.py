"""Speech recognition: the words in a recording."""
