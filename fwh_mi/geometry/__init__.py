"""Subspaces, the angles between them, and running moments. Nothing here knows a model."""
