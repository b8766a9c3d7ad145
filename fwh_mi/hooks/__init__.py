"""Hooks for any model. Each is a plain TransformerLens `(site, function)` pair."""

from fwh_mi.backends.protocol import Hook
from fwh_mi.hooks.attaching import applied
from fwh_mi.hooks.edits import ablate, edit, keep, orthogonalize, patch, steer
from fwh_mi.hooks.reading import activations, capture

__all__ = [
    "Hook",
    "ablate",
    "activations",
    "applied",
    "capture",
    "edit",
    "keep",
    "orthogonalize",
    "patch",
    "steer",
]
