"""Find where a transformer writes each factor of its world, and prove it by intervention.

Names load on first use, so importing the package does not import torch.
"""

import random
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fwh_mi import hooks as hooks
    from fwh_mi.backends.loading import load_model as load_model
    from fwh_mi.data.design import Design as Design
    from fwh_mi.data.design import Factor as Factor
    from fwh_mi.designs import chat_tokens as chat_tokens
    from fwh_mi.designs import grammar as grammar
    from fwh_mi.designs import post_style_grammar as post_style_grammar
    from fwh_mi.designs import read_examples as read_examples
    from fwh_mi.designs import read_pairs as read_pairs
    from fwh_mi.discovery import discover as discover
    from fwh_mi.errors import InputError as InputError
    from fwh_mi.errors import NoEvidenceWarning as NoEvidenceWarning
    from fwh_mi.estimators.sample import Sample as Sample
    from fwh_mi.geometry.angles import overlap as overlap
    from fwh_mi.geometry.angles import principal_cosines as principal_cosines
    from fwh_mi.geometry.edit import Edit as Edit
    from fwh_mi.geometry.site import Site as Site
    from fwh_mi.geometry.subspace import Subspace as Subspace
    from fwh_mi.hooks.export import export as export
    from fwh_mi.steering import tune as tune
    from fwh_mi.study import Study as Study
    from fwh_mi.toys.run import Run as Run
    from fwh_mi.toys.run import load_run as load_run
    from fwh_mi.toys.training import train as train
    from fwh_mi.tracing import trace as trace
    from fwh_mi.worlds.coupled import Chain as Chain
    from fwh_mi.worlds.coupled import Noisy as Noisy
    from fwh_mi.worlds.ghmm import GHMM as GHMM
    from fwh_mi.worlds.ghmm import bloch_walk as bloch_walk
    from fwh_mi.worlds.ghmm import mess3 as mess3
    from fwh_mi.worlds.specs import read_world as read_world
    from fwh_mi.worlds.world import World as World

__version__ = "0.1.0"

_MODULES = {
    "study": ["Study"],
    "steering": ["tune"],
    "tracing": ["trace"],
    "discovery": ["discover"],
    "hooks.export": ["export"],
    "data.design": ["Design", "Factor"],
    "errors": ["InputError", "NoEvidenceWarning"],
    "estimators.sample": ["Sample"],
    "geometry.edit": ["Edit"],
    "geometry.site": ["Site"],
    "geometry.angles": ["overlap", "principal_cosines"],
    "geometry.subspace": ["Subspace"],
    "designs": ["grammar", "post_style_grammar", "read_pairs", "read_examples", "chat_tokens"],
    "backends.loading": ["load_model"],
    "toys.run": ["Run", "load_run"],
    "toys.training": ["train"],
    "worlds.coupled": ["Chain", "Noisy"],
    "worlds.ghmm": ["GHMM", "bloch_walk", "mess3"],
    "worlds.specs": ["read_world"],
    "worlds.world": ["World"],
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:  # A type checker takes the imports above, and so still catches a typo.
    __all__ = sorted(["hooks", *_HOME])

    def __getattr__(name: str) -> object:
        if name == "hooks":
            return import_module("fwh_mi.hooks")
        if name not in _HOME:
            raise AttributeError(f"module 'fwh_mi' has no attribute {name!r}")
        state = random.getstate()  # Some dependencies draw from it as they are imported.
        try:
            return getattr(import_module(f"fwh_mi.{_HOME[name]}"), name)
        finally:
            random.setstate(state)

    def __dir__() -> list[str]:
        return __all__
