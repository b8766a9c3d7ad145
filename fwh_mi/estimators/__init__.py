"""Finding subspaces in activations. Tensors only: nothing here runs a model."""
