"""Finding the smallest number format that keeps the accuracy that was asked for."""
