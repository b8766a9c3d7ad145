"""The subspace of a probe that was fitted elsewhere."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi.errors import require


def probe_weights(probe: Any, x: Float[Tensor, "n d_model"]) -> Float[Tensor, "d_model k"]:
    """A fitted scikit-learn model's linear map, through any scaling or PCA in its pipeline.

    The activations `x` show whether it is linear.
    """
    width = x.shape[-1]
    require(hasattr(probe, "n_features_in_"), "the probe has not been fitted")
    require(probe.n_features_in_ == width, f"the probe was not fitted on {width} features")
    read = getattr(probe, "decision_function", None) or probe.predict
    sample = x[:: max(1, len(x) // 8)].double().numpy()
    points = np.concatenate([np.zeros((1, width)), np.eye(width), sample])
    outputs = np.asarray(read(points)).reshape(len(points), -1)
    require(outputs.dtype.kind == "f", "the probe is not linear, so it has no subspace")
    weights = outputs[1 : width + 1] - outputs[0]
    error = np.abs(sample @ weights + outputs[0] - outputs[width + 1 :]).max()
    require(error <= 1e-4 * np.abs(outputs).max(), "the probe is not linear, so it has no subspace")
    # Outputs that sum to 1 leave one more direction, which is only the fit's rounding.
    left, singular, _ = np.linalg.svd(weights, full_matrices=False)
    real = singular > 1e-3 * singular[0]
    return torch.from_numpy(weights if real.all() else left[:, real])
