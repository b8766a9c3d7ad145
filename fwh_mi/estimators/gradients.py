"""Subspaces in closed form, from the gradient of a behaviour at a site."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor


class Responses(NamedTuple):
    """One entry for each position of each pair. Changes run from the base to the donor."""

    gradient: Float[Tensor, "n d"]  # Of the log-odds of the donor's answer against the base's.
    moved: Float[Tensor, "n d"]  # The change in the activation.
    changed: Float[Tensor, "n value"]  # The change in the factor's value.

    def reads(self) -> Float[Tensor, "d value"]:
        """The gradient that goes with a rise in each value. For pairs, its signed mean."""
        return self._per_value(self.gradient)

    def writes(self) -> Float[Tensor, "d value"]:
        """The same for the activation: the mean difference."""
        return self._per_value(self.moved)

    def lever(self, rank: int, within: Float[Tensor, "d d"] | None = None) -> Float[Tensor, "d k"]:
        """To first order, patching the unit vector v gains the sum of (gradient·v)(moved·v).

        That is a quadratic form, so the best vectors are its leading eigenvectors. With `within`,
        they are mixtures of its columns, and the mixtures are returned.
        """
        form = (self.gradient.T @ self.moved).double()
        form = form if within is None else within.T @ form @ within
        return torch.linalg.eigh(form + form.T).eigenvectors.flip(1)[:, :rank]

    def _per_value(self, x: Float[Tensor, "n d"]) -> Float[Tensor, "d value"]:
        spread = (self.changed.T @ self.changed).double()
        return (x.T @ self.changed).double() @ torch.linalg.pinv(spread, rtol=1e-6, hermitian=True)
