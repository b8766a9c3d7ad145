"""Reading activations from a live model, and leaving it as it was found."""

from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.errors import require, require_type
from fwh_mi.geometry.subspace import check_site
from fwh_mi.hooks.positions import Cursor, Hook, Positions, position_table


class _Done(Exception):
    """Ends a forward pass at its last site; `stop_at_layer` differs between model classes."""


def capture(site: str, into: MutableMapping[str, Tensor], *, positions: Positions = None) -> Hook:
    """Store the site's activations as `into[site]`, [batch, pos, d_model], at every forward pass.

    During generation they cover the whole text so far. Negative positions count from its end.
    """
    table = None if positions is None else position_table(positions)
    cursor, pieces = Cursor(), list[Tensor]()

    def function(activation: Float[Tensor, "batch pos d_model"], hook: Any) -> None:
        if cursor.advance(activation) == 0:
            pieces.clear()
        pieces.append(activation)
        whole = torch.cat(pieces, 1)  # A copy, safe from later in-place hooks.
        length = whole.shape[1]
        if table is None:
            into[site] = whole
        elif -length <= table.min() and table.max() < length:
            require(len(table) in (1, len(whole)), "positions needs one row, or one for each input")
            into[site] = whole[torch.arange(len(whole))[:, None], table]
        else:
            into.pop(site, None)  # Generation may reach them yet.

    return check_site(site), function


@contextmanager
def applied(model: Any, *hooks: Hook) -> Iterator[None]:
    """`model.hooks(fwd_hooks=hooks)`, refusing a site that the model lacks."""
    for hook in hooks:
        require_type(hook, tuple, "hooks one by one, as in applied(model, *hooks)")
    require_sites(model, [site for site, _ in hooks])
    with model.hooks(fwd_hooks=list(hooks)):
        yield


def require_sites(model: Any, sites: Sequence[str]) -> None:
    known, last = model.hook_dict, model.cfg.n_layers - 1
    for site in sites:
        require(site in known, f"the model has no site {site!r}; its blocks are 0 to {last}")


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Dropout off, then each module back in the mode that it was in."""
    roots = model, getattr(model, "original_model", model)  # A bridge hides the model it wraps.
    training = [module for root in roots for module in root.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def activations(
    model: Any,
    tokens: Int[Tensor, "batch pos"],
    sites: str | Sequence[str],
    *,
    positions: Positions = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Float[Tensor, "batch n d_model"]]:
    """Capture many sites in one pass, under `hooks`, and stop once the last has been read."""
    require(
        getattr(tokens, "ndim", 0) == 2, "tokens must be [batch, pos], as model.to_tokens gives"
    )
    if positions is not None and position_table(positions).min() < 0:
        pad = getattr(model.tokenizer, "pad_token_id", None)
        padded = tokens[:, -1] == (-1 if pad is None else pad)
        require(
            padded.all() or not padded.any(),
            "some rows end in padding, which a negative position would read; give each row's own",
        )
    wanted = [sites] if isinstance(sites, str) else list(sites)
    found: dict[str, Tensor] = {}

    def stop(activation: Tensor, hook: Any) -> None:
        if found.keys() >= set(wanted):
            raise _Done

    readers = [capture(site, found, positions=positions) for site in wanted]
    stops = [(site, stop) for site in wanted]
    with evaluating(model), applied(model, *hooks, *readers, *stops), suppress(_Done):
        model(tokens.to(next(model.parameters()).device))
    require(
        found.keys() >= set(wanted),
        f"nothing was read at {sorted(set(wanted) - set(found))}; the input has "
        f"{tokens.shape[1]} positions",
    )
    return found
