"""Which studies a sweep is made of: the built-in ones, and users' TOML files."""

import math
import tomllib
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fwh_mi import storage
from fwh_mi.errors import InputError, first_problem, require
from fwh_mi.settings import Training, WorldSettings, validated

MAX_CELLS = 10_000


class Grid(BaseModel):
    """Every combination of the lists in `grid`, with the fixed `settings`, for each seed."""

    model_config = ConfigDict(extra="forbid", strict=True)
    grid: dict[str, list[object]] = {}
    settings: dict[str, object] = {}
    seeds: int = Field(default=3, ge=1)


def _grid(seeds: int, **values: object) -> Grid:
    varied = {key: value for key, value in values.items() if isinstance(value, list)}
    return Grid(
        grid=varied, settings={k: v for k, v in values.items() if k not in varied}, seeds=seeds
    )


BUILT_IN = {
    "factors": [
        _grid(3, factors=[1, 2, 3, 4, 5, 6, 7, 8], head="joint"),
        _grid(3, factors=[8, 12, 16], head="factored"),
        _grid(1, factors=[24, 32], head="factored"),
    ],
    "width": [
        _grid(1, d_model=[64, 128, 256, 512], factors=8, head="factored"),
        _grid(1, factors=[2, 5], d_model=[120, 480]),
    ],
    "joint": [_grid(1, targets=["exact", "sampled"], factors=8, steps=2500)],
    "init": [
        _grid(3, init_scale=[0.005, 0.02, 0.04, None]),
        _grid(3, head_decay=[0.003]),
        _grid(1, factors=[2, 16], head_decay=[0.0, None]),
    ],
    # The schedule does not depend on the budget, so a short run is the start of a long one.
    "dynamics": [_grid(1, steps=[25, 50, 100, 200, 400, 800, Training.steps])],
    "lstm": [_grid(3, arch=["transformer", "lstm"])],
    "chain": [_grid(1, world=["independent", "chain"])],
    "noise": [_grid(1, noise=[0.1, 0.2, 0.5], steps=[400, 2000], world="noise")],
    "gpt2": [_grid(3, model="gpt2", layer=9)],
}


class Point(NamedTuple):
    sweep: str
    values: dict[str, object]  # What the grid set, the seed included.
    toy: tuple[WorldSettings, Training] | None  # None for the language study.

    def label(self) -> str:
        return f"{self.sweep}: " + " ".join(f"{key}={value}" for key, value in self.values.items())


def points(name: str, first_seed: int, seeds: int | None) -> list[Point]:
    """`name` is a built-in sweep, all, or a TOML file. `seeds` overrides each grid's own count."""
    if name == "all":
        return [point for each in BUILT_IN for point in points(each, first_seed, seeds)]
    try:
        grids, found = BUILT_IN.get(name) or [_read(Path(name))], []
        for grid in grids:
            count = seeds or grid.seeds
            require(
                0 < count * math.prod(map(len, grid.grid.values())) <= MAX_CELLS,
                f"a sweep takes 1 to {MAX_CELLS:,} cells",
            )
            for *chosen, seed in product(
                *grid.grid.values(), range(first_seed, first_seed + count)
            ):
                values = dict(zip(grid.grid, chosen, strict=True)) | grid.settings | {"seed": seed}
                toy = None if name == "gpt2" else _settings(values, name)
                found.append(Point(Path(name).stem, values, toy))
    except ValidationError as error:
        raise InputError(f"{name}: {first_problem(error)}") from error
    return found


def _read(path: Path) -> Grid:
    require(
        path.suffix.lower() == ".toml",
        f"no sweep {str(path)!r}; give all, {', '.join(BUILT_IN)} or a .toml file",
    )
    require(
        path.stem not in ("all", "cells", *BUILT_IN),
        f"{path}: {path.stem} is a built-in name; rename the file",
    )
    with storage.reading(path, "sweep"):
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    grid = Grid.model_validate(content)
    require(grid.grid or grid.settings, f"{path} sets nothing; give it a [grid] table")
    known = {field.name for kind in (WorldSettings, Training) for field in fields(kind)} - {"seed"}
    for key in (*grid.grid, *grid.settings):
        require(key in known, f"{path}: no setting {key!r}; there are {', '.join(sorted(known))}")
        require(key not in grid.grid or key not in grid.settings, f"{path}: {key} is set twice")
    return grid


def _settings(values: dict[str, object], name: str) -> tuple[WorldSettings, Training]:
    if "world_file" in values:
        values = values | {"world_file": Path(name).parent / str(values["world_file"])}
    try:
        return validated(WorldSettings, values), validated(Training, values)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
