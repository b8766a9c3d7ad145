"""Hooks for any TransformerLens model. Each is a plain `(site, function)` pair."""

from fwh_mi.hooks.edits import ablate, keep, orthogonalize, patch, steer
from fwh_mi.hooks.positions import Hook
from fwh_mi.hooks.reading import activations, applied, capture

__all__ = [
    "Hook",
    "ablate",
    "activations",
    "applied",
    "capture",
    "keep",
    "orthogonalize",
    "patch",
    "steer",
]
