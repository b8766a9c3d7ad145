"""A trained toy model with its world and its record, and their files."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fwh_mi import storage
from fwh_mi.backends.devices import pick_device
from fwh_mi.backends.protocol import Model
from fwh_mi.errors import require
from fwh_mi.results import Recipe, Step
from fwh_mi.settings import Training
from fwh_mi.storage import CHECKPOINT, CONFIG, MODEL
from fwh_mi.toys.build import build_model, weights_of
from fwh_mi.worlds.specs import world_from_spec
from fwh_mi.worlds.world import World


@dataclass(frozen=True)
class Record:
    """How training went. The gaps are from sequences that neither it nor its stopping rule saw."""

    converged: bool
    gap_closed: float
    gap_closed_per_factor: list[float]
    steps: int
    seconds: float
    chance_loss: float
    bayes_loss: float
    curve: list[Step]
    recipe: Recipe


@dataclass(frozen=True, repr=False)
class Run:
    """A trained toy: its `model`, `world` and `settings`, and the `training` record."""

    model: Model
    """A TransformerBridge, or under TransformerLens 3 a HookedTransformer; or else a HookedLSTM."""
    world: World
    settings: Training
    training: Record

    def __post_init__(self) -> None:
        if not self.training.converged:  # The name goes into every subspace found in the model.
            self.model.cfg.model_name += " (NOT CONVERGED)"

    def untrained(self) -> Model:
        """The same model as it was before the first step: the control."""
        return build_model(self.world, self.settings, device=str(self.model.cfg.device))

    def save(self, folder: str | Path) -> None:
        """Write the run to `folder`, for `load_run`. A folder that holds another run is refused."""
        claim(Path(folder), self.world, self.settings)
        weights, record = weights_of(self.model), asdict(self.training)
        storage.write_tensors(Path(folder, MODEL), "model", weights, {"training": record})

    def __repr__(self) -> str:
        state = "converged" if self.training.converged else "NOT CONVERGED"
        gap, steps = self.training.gap_closed, self.training.steps
        return f"Run({state}: {gap:.1%} of the gap closed in {steps:,} steps; {self.world})"


def load_run(folder: str | Path, device: str = "auto") -> Run:
    """The `Run` that `train` or the toy command saved in `folder`, with its model on `device`."""
    config = storage.read_json(Path(folder, CONFIG), "run")
    require("training" in config, f"{folder} holds a study, but no toy model")
    with storage.reading(Path(folder, CONFIG), "run"):
        world, settings = world_from_spec(config["world"]), Training(**config["training"])
    weights, metadata = storage.read_tensors(Path(folder, MODEL), "model")
    device = pick_device(device)
    with storage.reading(Path(folder, MODEL), "model"):
        model = build_model(world, settings, weights, device)
        record = Record(**json.loads(metadata["training"]))
    return Run(model, world, settings, record)


def describe(world: World, settings: Training) -> storage.Json:
    """All that decides what training gives."""
    head = settings.head_for(world.codes.alphabets, world.kind == World.kind)
    return {"world": world.spec(), "training": asdict(replace(settings, head=head))}


def claim(folder: Path, world: World, settings: Training) -> None:
    """Mark the folder as this run's, unless it is another's."""
    path, config = folder / CONFIG, describe(world, settings)
    if path.exists():
        stored = storage.read_json(path, "run")
        same = all(stored.get(key) == value for key, value in config.items())
        require(same, f"{folder} holds another run; choose a new folder")
    for name, kind in ((MODEL, "model"), (CHECKPOINT, "checkpoint")):
        ours = path.exists() and storage.holds(folder / name, kind)
        require(
            ours or not (folder / name).exists(),
            f"{folder} holds another {name}; choose a new folder",
        )
    if not path.exists():
        storage.write_json(path, "run", config)
