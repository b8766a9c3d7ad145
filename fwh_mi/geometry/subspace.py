"""A subspace of the activations at one site, and its file."""

import copy
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi import storage
from fwh_mi.errors import InputError, require, require_type
from fwh_mi.geometry.fingerprint import Fingerprint
from fwh_mi.geometry.site import Site


@dataclass(frozen=True)
class Origin:
    """Where a subspace came from. None means unknown."""

    model: str | None = None
    factor: str | None = None
    estimator: str | None = None
    weight_processing: str | None = None
    """centred if each activation had its own mean removed, else raw."""
    bos: bool | None = None
    calibrated_on: str | None = None
    """The model that gave the mean and units, if the subspace was transferred to it."""
    confound: str | None = None
    """What the subspace mostly is, if the audit would call it confounded."""


class Sinks(NamedTuple):
    """How to tell an attention sink from the rows on which a subspace was fitted."""

    norm: float  # Any token above this is one.
    first: bool  # Whether a text's first token is one, whatever its norm.


class Units(NamedTuple):
    """Mean coordinates given the factor's value: `(value - centre) @ gain`."""

    centre: Float[Tensor, " value"]
    gain: Float[Tensor, "value k"]


class Subspace:
    """The span of `vectors`, [d_model k] or [d_model], at `site`.

    `basis` is orthonormal, and its first column points as the first vector does. `mean` is the
    activation that ablation restores. `units` lets `steer` work in the factor's own values; a
    single vector is its own unit, the step from side a to side b.

    A subspace that a study found also holds `sinks`, and the `fingerprint` of its model, so that
    another model refuses it. See `transferred`.

    `origin` records the model, factor and estimator that it came from.
    """

    def __init__(
        self,
        vectors: object,
        site: str,
        mean: object = None,
        units: Units | None = None,
        origin: Origin | None = None,
    ) -> None:
        columns = as_float64(vectors, "vectors")
        if columns.ndim == 1 or columns.shape[:-1] == (1,):  # Linear layers hold one as a row.
            columns = columns.reshape(-1, 1)
        require(
            columns.ndim == 2 and 0 < columns.shape[1] <= columns.shape[0],
            f"vectors must be [d_model] or [d_model, k], not {list(columns.shape)}; "
            "transpose them if each row is a direction",
        )
        self.basis: Float[Tensor, "d_model k"] = orthonormal(columns)
        self.site, self.origin = Site(site), origin or Origin()
        self.sinks: Sinks | None = None
        self.levels: tuple[str, ...] | None = None
        self.fingerprint: Fingerprint | None = None
        self.mean = None if mean is None else as_float64(mean, "mean")
        require(
            self.mean is None or self.mean.shape == (self.d_model,),
            f"mean must hold {self.d_model} numbers",
        )
        if units is None and columns.shape[1] == 1:
            units = Units(torch.full((1,), torch.nan).double(), columns.T @ self.basis)
        self.units = units

    @property
    def d_model(self) -> int:
        """The width of the activations."""
        return self.basis.shape[0]

    @property
    def rank(self) -> int:
        """Its number of dimensions."""
        return self.basis.shape[1]

    @property
    def centre(self) -> Float[Tensor, " d_model"]:
        """The mean, or zero if there is none."""
        return torch.zeros(self.d_model).double() if self.mean is None else self.mean

    def value(self, given: object) -> Float[Tensor, "*each value"]:
        """Numbers as they are, a level's name as its value, and two names as the step between."""
        if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str):
            return self.value(given[1]) - self.value(given[0])
        if not isinstance(given, str):
            return torch.atleast_1d(as_float64(given, "value"))
        names = [level.casefold() for level in self.levels or ()]
        known = ", ".join(self.levels or ["numbers"])
        require(given.casefold() in names, f"no value {given!r}; this factor's are {known}")
        return torch.eye(len(names)).double()[names.index(given.casefold()), len(names) == 2 :]

    def transferred(self) -> Subspace:
        """A copy that any model of this width accepts. Its origin stays as it is."""
        free = copy.copy(self)
        free.fingerprint = None
        return free

    def check_model(self, name: str, fingerprint: Fingerprint) -> None:
        """Refuse a model other than the one that this subspace belongs to."""
        mine, home = self.fingerprint, self.origin.calibrated_on or self.origin.model
        require(
            mine is None or mine.matches(fingerprint),
            f"this subspace belongs to {home}, and this {name} has other weights or adapters; "
            "refit it here or, to carry it over on purpose, pass subspace.transferred()",
        )

    def check_stream(self, x: Float[Tensor, "*shape d"]) -> None:
        """Refuse activations on which this subspace would not mean what it did where it was fitted.

        Centring removes only the all-ones direction, so a basis with no part along that serves
        centred and raw streams alike.
        """
        source = (
            f"this subspace (from {self.origin.model})" if self.origin.model else "this subspace"
        )
        require(
            x.shape[-1] == self.d_model,
            f"{source} has width {self.d_model} and the model has {x.shape[-1]}; refit it there",
        )
        if self.origin.weight_processing == "raw" and self.basis.sum(0).abs().max() > 1e-4:
            require(
                not is_centred(x),
                f"{source} was fitted on an uncentred stream, and this model centres its stream; "
                "load the model without weight processing, or refit the subspace on it",
            )

    def save(self, path: str | Path) -> None:
        """Write it to the safetensors file `path`, with its site, units and origin."""
        tensors = {"basis": self.basis} | (self.units._asdict() if self.units else {})
        tensors |= {} if self.mean is None else {"mean": self.mean}
        if self.fingerprint is not None:
            embedding, stream, head, rounding = self.fingerprint
            parts = {"fingerprint": embedding, "stream": stream, "head": head}
            tensors |= {name: part for name, part in parts.items() if part is not None}
            tensors["rounding"] = torch.tensor(rounding)
        described = asdict(self.origin) | {
            "sinks": self.sinks and json.dumps(self.sinks),
            "levels": self.levels,
        }
        known = {key: value for key, value in described.items() if value is not None}
        storage.require_replaceable(Path(path), "subspace")
        storage.write_tensors(Path(path), "subspace", tensors, known | {"site": self.site})

    @classmethod
    def load(cls, path: str | Path) -> Subspace:
        """The subspace that `save` or a command wrote to `path`."""
        tensors, metadata = storage.read_tensors(Path(path), "subspace")
        with storage.reading(Path(path), "subspace"):
            site, bos = metadata.pop("site"), json.loads(metadata.pop("bos", "null"))
            sinks = json.loads(metadata.pop("sinks", "null"))
            levels = json.loads(metadata.pop("levels", "null"))
            origin = replace(Origin(bos=bos), **metadata)  # type: ignore[arg-type]
            loaded = cls(tensors["basis"], site, tensors.get("mean"), origin=origin)
            loaded.basis = tensors["basis"]  # Bit for bit, not orthonormalised again.
            loaded.units = Units(tensors["centre"], tensors["gain"]) if "gain" in tensors else None
            loaded.sinks = sinks and Sinks(*sinks)
            if "fingerprint" in tensors:
                rest = tensors.get("stream"), tensors.get("head"), float(tensors.get("rounding", 0))
                loaded.fingerprint = Fingerprint(tensors["fingerprint"], *rest)
            loaded.levels = levels and tuple(levels)
        return loaded

    def __repr__(self) -> str:
        known = [f"{key}={value!r}" for key, value in asdict(self.origin).items() if value]
        return f"Subspace({', '.join([f'rank {self.rank} of {self.d_model}', self.site, *known])})"


def require_subspaces(*given: object) -> None:
    for one in given:
        require_type(one, Subspace, 'a Subspace, such as study.encode()["name"]')


def is_centred(x: Float[Tensor, "*shape d"]) -> bool:
    """Whether every vector has mean zero, to the precision of its dtype."""
    tolerance = max(1e-5, torch.finfo(x.dtype).eps / 4)
    x = x.detach().float()
    return bool((x.mean(-1).abs() <= tolerance * x.square().mean(-1).sqrt()).all())


def orthonormal(columns: Float[Tensor, "d n"]) -> Float[Tensor, "d k"]:
    """Gram-Schmidt, differentiably. Dependent columns give a basis of lower rank."""
    lengths = columns.detach().norm(dim=0)
    require(lengths.max() > 0, "the vectors are all zero, so they span nothing")
    left, singular, _ = torch.linalg.svd(columns.detach() / lengths.clamp(min=1e-300), False)
    rank = int((singular > 1e-6 * singular[0]).sum())
    if rank < columns.shape[1]:
        return left[:, :rank]
    q, r = torch.linalg.qr(columns)
    return q * r.diagonal().sign()


def as_float64(values: object, what: str) -> Float[Tensor, "..."]:
    try:
        tensor = (
            values.cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values, float))
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{what} must be a tensor or a regular array of numbers ({error})"
        ) from error
    require(tensor.isfinite().all(), f"{what} must be finite")
    return tensor.double()
