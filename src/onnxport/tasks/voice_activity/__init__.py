"""Voice activity detection: when someone speaks in a recording."""
