"""What several targets have in common. No target imports another."""
