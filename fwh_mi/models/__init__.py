"""Building, training and loading models. Only this package imports TransformerLens."""
