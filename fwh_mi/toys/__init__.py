"""Building, training and loading toy models."""
