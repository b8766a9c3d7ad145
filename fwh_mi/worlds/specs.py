"""Worlds as plain data: in run folders, in flags, and in files that users write."""

import json
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fwh_mi import storage
from fwh_mi.errors import InputError, first_problem, require
from fwh_mi.settings import WorldSettings
from fwh_mi.worlds.coupled import Chain, Noisy
from fwh_mi.worlds.ghmm import GHMM
from fwh_mi.worlds.world import World


class FactorSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    operators: list[list[list[float]]]
    start: list[float] | None = None
    name: str = "factor"

    def build(self, where: str) -> GHMM:
        try:
            return GHMM(self.operators, self.start, self.name)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error


class WorldSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    kind: Literal["independent", "chain", "noise"] = "independent"
    factors: list[FactorSpec] = []
    variants: list[list[FactorSpec]] = []
    noise: float | None = None
    seed: int = 0

    @model_validator(mode="after")
    def _fits_its_kind(self) -> "WorldSpec":
        chain = self.kind == "chain"
        require(
            (bool(self.variants), bool(self.factors)) == (chain, not chain),
            'give `factors`, or `variants` with kind = "chain"',
        )
        noisy = self.kind == "noise"
        require(noisy == (self.noise is not None), '`noise` and kind = "noise" go together')
        return self


def world_from_spec(content: object) -> World:
    try:
        spec = WorldSpec.model_validate(content)
    except ValidationError as error:
        raise InputError(first_problem(error)) from error
    if spec.kind == "chain":
        variants = [[v.build(f"factor {n}") for v in vs] for n, vs in enumerate(spec.variants)]
        return Chain(variants, spec.seed)
    factors = [factor.build(f"factor {n}") for n, factor in enumerate(spec.factors)]
    return (
        World(factors, spec.seed) if spec.noise is None else Noisy(factors, spec.noise, spec.seed)
    )


def read_world(path: str | Path) -> World:
    """The `World` whose operators are in the TOML or JSON file at `path`.

    >>> train(read_world("world.toml"))
    """
    path = Path(path)
    with storage.reading(path, "world"):
        parse = json.loads if path.suffix.lower() == ".json" else tomllib.loads
        content = parse(path.read_text(encoding="utf-8-sig"))
    try:
        return world_from_spec(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def make_world(settings: WorldSettings) -> World:
    if settings.world_file is not None:
        return read_world(settings.world_file)
    if settings.world == "chain":
        return Chain.paper(settings.factors)
    world = World.standard(settings.factors, settings.x, settings.a, settings.alpha, settings.beta)
    return Noisy(world.factors, settings.noise) if settings.world == "noise" else world
