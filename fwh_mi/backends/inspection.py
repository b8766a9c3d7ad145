"""What a pass over a few fixed tokens shows: which model this is, and what its sites mean."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import NoReturn

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import normalize

from fwh_mi.backends.plain import collect
from fwh_mi.backends.protocol import Backend
from fwh_mi.backends.state import device_of, measuring, modules_of, users_hooks, without_hooks
from fwh_mi.errors import InputError, require
from fwh_mi.geometry.fingerprint import Fingerprint
from fwh_mi.geometry.site import Site

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REBUILT_BUFFERS = ("rotary", "inv_freq", "mask")  # A model grows these as its inputs do.


def fingerprint(backend: Backend, site: Site) -> Fingerprint:
    """For a subspace at `site`. It is the same through every class and loader."""
    table, end = backend.embedding().detach(), Site.after(backend.facts.layers)
    rows = table[_fixed_tokens(backend)].cpu().double()
    corner = (rows - rows.mean(1, keepdim=True))[:, :16].flatten()
    found = _activations(backend, [end] if site.head is None else [end, site])
    if not found[end].isfinite().all():
        with _fixed_pass(backend) as tokens:
            refuse_non_finite(backend, tokens)
    return Fingerprint(
        embedding=torch.cat([torch.tensor([backend.facts.layers]), normalize(corner, dim=0)]),
        stream=normalize(found[end] - found[end].mean(-1, keepdim=True), dim=-1),
        head=None if site.head is None else normalize(found[site], dim=-1),
        rounding=torch.finfo(table.dtype).eps,
    )


def refuse_non_finite(backend: Backend, tokens: Int[Tensor, "1 pos"]) -> NoReturn:
    """Names the first block at fault."""
    sites = [Site.after(n) for n in range(backend.facts.layers + 1)]
    found = collect(backend, partial(backend.forward, tokens.to(device_of(backend))), sites)
    first = next((site for site in sites if not found[site].isfinite().all()), None)
    where = f"from {first} on" if first else "under this edit"
    raise InputError(f"the model's activations are not finite {where}")


def has_site(backend: Backend, name: str) -> bool:
    with suppress(InputError), backend.attached([(name, lambda x, hook: None)]):
        return True
    return False


def has_biases(backend: Backend) -> bool:
    weights = backend.roots[-1].named_parameters()
    return any(w.any() for name, w in weights if name.endswith(("bias", ".b", ".b_V", ".b_O")))


def require_summed(backend: Backend, sites: Iterable[Site]) -> None:
    """Refuse a site inside a block unless attention and the MLP are all that the block adds."""
    inside = {s.layer: s for s in sites if s.kind in ("attn_out", "mlp_out", "resid_mid")}
    kinds = ["resid_post", "resid_pre", "attn_out", "mlp_out"][: 4 if backend.facts.mlps else 3]
    parts = {n: [Site(f"blocks.{n}.hook_{kind}") for kind in kinds] for n in inside}
    found = _activations(backend, list(chain(*parts.values()))) if parts else {}
    for layer, site in inside.items():
        after, before, *added = (found[part] for part in parts[layer])
        require(
            not (after - before - sum(added)).norm() > 1e-3 * (after - before).norm(),
            f"block {layer} of this model does not simply add its attention's and its MLP's "
            f"outputs to the stream, so {site} would mislead; use hook_resid_post",
        )


class Snapshot:
    """The weights, parts, settings, hooks and outputs of a model at one time."""

    def __init__(self, backend: Backend) -> None:
        # Outputs show what the rest may miss, such as an adapter that was switched off.
        with _fixed_pass(backend) as tokens:
            logits = backend.forward(tokens).cpu().nan_to_num(0, 0, 0)
        self.outputs = logits - logits.mean(-1, keepdim=True)
        modules = modules_of(backend)
        held = [getattr(root, name, None) for root in backend.roots for name in ("cfg", "config")]
        tensors = {id(t): t for module in modules for t in _tensors(module)}
        self.state = {
            "parts": [*modules, *map(type, modules), *chain(*map(_settings, modules))],
            "settings": [
                (name, value)
                for config in filter(None, held)
                for name, value in vars(config).items()
                if isinstance(value, float | str)
            ],
            "hooks": users_hooks(backend),
            # By content, since an edit through `.data` leaves no other trace.
            "weights": [_checksum(tensor) for tensor in tensors.values()],
        }

    def differences(self, other: Snapshot) -> list[str]:
        if changed := [name for name, value in self.state.items() if value != other.state[name]]:
            return changed
        moved = (self.outputs - other.outputs).norm() > 1e-3 * self.outputs.norm()
        return ["outputs"] if moved else []


def _fixed_tokens(backend: Backend) -> Int[Tensor, " pos"]:
    return torch.arange(4) * 97 % min(len(backend.embedding()), 1000)


@contextmanager
def _fixed_pass(backend: Backend) -> Iterator[Int[Tensor, "1 pos"]]:
    with torch.no_grad(), measuring(backend), without_hooks(backend):
        yield _fixed_tokens(backend)[None, : backend.facts.context].to(device_of(backend))


def _activations(
    backend: Backend, sites: Sequence[Site]
) -> dict[Site, Float[Tensor, "pos _width"]]:
    with _fixed_pass(backend) as tokens:
        found = collect(backend, partial(backend.forward, tokens), sites)
    return {site: x[0].float().cpu() for site, x in found.items()}


def _settings(module: nn.Module) -> list[object]:
    """Such as an activation function, a replaced `forward` or a scale."""
    return [
        value
        for name, value in vars(module).items()
        if not name.startswith("_") and (callable(value) or isinstance(value, float))
    ]


def _tensors(module: nn.Module) -> Iterable[Tensor]:
    buffers = [
        buffer
        for name, buffer in module._buffers.items()
        if not any(word in name for word in _REBUILT_BUFFERS)
    ]
    found = (*module._parameters.values(), *buffers)
    return (tensor for tensor in found if tensor is not None and not tensor.is_meta)


def _checksum(tensor: Tensor) -> int:
    """Integer sums are exact, so this does not depend on the number of threads."""
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    if bits.ndim >= 2:
        bits = bits.sum(bits.stride().index(min(bits.stride())), dtype=bits.dtype)
    return zlib.crc32(bits.cpu().numpy().tobytes())
