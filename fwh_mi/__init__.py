"""Find where a transformer writes each factor of its world, and prove it by intervention.

Names load on first use, so importing the package does not import torch.
"""

import random
from importlib import import_module

lazy import fwh_mi.hooks as hooks
lazy from fwh_mi.backends.loading import load_model
lazy from fwh_mi.data.design import Design, Factor
lazy from fwh_mi.designs import chat_tokens, grammar, post_style_grammar, read_examples, read_pairs
lazy from fwh_mi.discovery import discover
lazy from fwh_mi.errors import InputError, NoEvidenceWarning
lazy from fwh_mi.estimators.sample import Sample
lazy from fwh_mi.geometry.angles import overlap, principal_cosines
lazy from fwh_mi.geometry.edit import Edit
lazy from fwh_mi.geometry.site import Site
lazy from fwh_mi.geometry.subspace import Subspace
lazy from fwh_mi.hooks.export import export
lazy from fwh_mi.steering import tune
lazy from fwh_mi.study import Study
lazy from fwh_mi.toys.run import Run, load_run
lazy from fwh_mi.toys.training import train
lazy from fwh_mi.tracing import trace
lazy from fwh_mi.worlds.coupled import Chain, Noisy
lazy from fwh_mi.worlds.ghmm import GHMM, bloch_walk, mess3
lazy from fwh_mi.worlds.specs import read_world
lazy from fwh_mi.worlds.world import World

# rich draws from `random` as it loads. Left for later, that would move a user's seeded stream.
_state = random.getstate()
import_module("rich.style")
random.setstate(_state)

__version__ = "0.2.0"
__all__ = [
    "GHMM",
    "Chain",
    "Design",
    "Edit",
    "Factor",
    "InputError",
    "NoEvidenceWarning",
    "Noisy",
    "Run",
    "Sample",
    "Site",
    "Study",
    "Subspace",
    "World",
    "bloch_walk",
    "chat_tokens",
    "discover",
    "export",
    "grammar",
    "hooks",
    "load_model",
    "load_run",
    "mess3",
    "overlap",
    "post_style_grammar",
    "principal_cosines",
    "read_examples",
    "read_pairs",
    "read_world",
    "trace",
    "train",
    "tune",
]
