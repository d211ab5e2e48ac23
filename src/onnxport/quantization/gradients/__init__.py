"""Gradients without a training framework. They show which values of a network matter to its answers."""
