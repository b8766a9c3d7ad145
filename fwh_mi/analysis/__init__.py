"""Estimators and tests of subspaces, on any model and any design."""
