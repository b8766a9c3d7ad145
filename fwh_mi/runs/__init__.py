"""Whole studies, the folders that they leave, and sweeps of them."""
