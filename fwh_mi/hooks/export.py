"""A steering vector as a file that other programs read."""

import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from fwh_mi import storage
from fwh_mi.backends.protocol import Hook
from fwh_mi.errors import InputError, require
from fwh_mi.geometry.edit import Edit
from fwh_mi.geometry.subspace import Origin, Subspace
from fwh_mi.hooks.edits import steer
from fwh_mi.hooks.placing import EditHook


def export(steering: Subspace | Hook, path: str | Path, by: object = None) -> None:
    """Write a steering vector to `path`, for use without this package.

    `steering` is a subspace, which is steered `by` that much (1 by default), or a hook that only
    adds a vector at every token. A `.gguf` file is a llama.cpp control vector. A `.safetensors`
    file holds the `vector` to add to the output of block `layer`; it is `scale` times `direction`.

        >>> export(study.encode()["calm"], "calm.gguf", by=2)
    """
    require(by is None or isinstance(steering, Subspace), "a hook has its own strength; drop `by`")
    pair = steer(steering, by) if isinstance(steering, Subspace) else steering
    hook, path = pair[-1] if isinstance(pair, tuple) else None, Path(path)
    if not isinstance(hook, EditHook):
        raise InputError("give a Subspace, or a hook such as steer(subspace, by=2)")
    edit, layer = hook.change, hook.site.depth - 1
    if not isinstance(edit, Edit) or not edit.is_addition:
        raise InputError(
            "only a plain addition can be exported, as steer(subspace, by=...) is; this edit "
            "depends on the activations or on the row"
        )
    require(hook.selection is None, "an exported vector is added at every token; drop `positions`")
    require(
        hook.site.between_blocks and layer >= 0,
        f"an exported vector is added to a block's output, and {hook.site} is not one",
    )
    vector = edit.affine().bias.detach().float()
    require(vector.any(), "the vector is zero, so it would do nothing")
    origin = hook.subspaces[0].origin if hook.subspaces else Origin()
    require(
        origin.confound is None,
        f"the direction of {origin.factor} is confounded: it is mostly {origin.confound}. Change "
        "the texts, or export Subspace(vector, site) to write the bare vector on purpose",
    )
    model = origin.calibrated_on or origin.model or "unknown"
    if path.suffix.lower() == ".gguf":
        storage.require_replaceable(path, "steering", _is_control_vector(path))
        storage.write_bytes(path, _control_vector(vector, layer, model))
        return
    require(path.suffix.lower() == ".safetensors", f"{path} must end in .gguf or .safetensors")
    storage.require_replaceable(path, "steering")
    scale = vector.norm()
    tensors = {"vector": vector, "direction": vector / scale, "scale": scale}
    described = {
        "layer": layer,
        "scale": float(scale),
        "model": model,
        "factor": origin.factor or "",
    }
    storage.write_tensors(path, "steering", tensors | {"layer": torch.tensor(layer)}, described)


def _is_control_vector(path: Path) -> bool:
    """A GGUF file names its architecture first."""
    with suppress(OSError), path.open("rb") as file:
        return b"controlvector" in file.read(128)
    return False


def _control_vector(vector: Float[Tensor, " d_model"], layer: int, model: str) -> bytes:
    """llama.cpp adds `direction.N` to the output of block N, counting from 0."""
    try:
        from gguf import GGUFWriter
    except ImportError as error:
        raise InputError("a .gguf file needs the gguf package; install the gguf extra") from error
    require(layer > 0, "llama.cpp cannot add a vector at layer 0; steer at a later layer")
    with tempfile.TemporaryDirectory() as folder:  # The writer takes only a path.
        writer = GGUFWriter(path := Path(folder, "vector.gguf"), "controlvector")
        writer.add_string("controlvector.model_hint", model)
        writer.add_uint32("controlvector.layer_count", 1)
        writer.add_tensor(f"direction.{layer}", vector.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
