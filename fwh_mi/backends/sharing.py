"""The shortcut for any architecture: the model's own modules, with no work done twice.

In a causal model, tokens with the same prefix have the same activations. So the model makes its
ordinary pass over a batch, but each MLP and each linear layer is given only the distinct prefixes.
Attention sees whole rows, so sliding windows, ALiBi and state-space layers need no special care.
An edit is resumed from the model's own key-value cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import gelu
from torch.overrides import TorchFunctionMode

from fwh_mi.backends.kept import Kept
from fwh_mi.backends.plain import Done, Plain, at, changing, collect
from fwh_mi.backends.prefixes import Prefixes, rows_at
from fwh_mi.backends.products import affine
from fwh_mi.backends.protocol import Caching, Resume, Weigh
from fwh_mi.backends.state import device_of, modules_of, overriding
from fwh_mi.geometry.edit import Change
from fwh_mi.geometry.site import Site


class Products(TorchFunctionMode):
    """Takes over the products of activations with weights, and leaves all else to torch."""

    def __init__(
        self, prefixes: Prefixes | None = None, columns: tuple[int, Tensor | slice] | None = None
    ) -> None:
        self.prefixes = prefixes
        self.columns = columns  # Of a layer with this many outputs, only these are wanted.

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        if func is nn.functional.linear and _are_ordinary(args[0], args[1]):
            return self._product(args[0], args[1].T, *args[2:])
        if func is torch.addmm and _are_ordinary(args[1], args[2]) and args[0].ndim == 1:
            return self._product(args[1], args[2], args[0])
        if func is torch.matmul and _are_ordinary(*args) and isinstance(args[1], nn.Parameter):
            return self._product(*args)
        if func is Tensor.contiguous and self.columns and args[0].shape[:-1] == self.columns[:1]:
            return args[0]  # HookedTransformer would copy its whole unembedding at every call.
        return func(*args)

    def once_each(self, compute: Callable[[Tensor], Any], x: Tensor) -> Any:
        """`compute(x)`, for a function that treats every token apart."""
        prefixes = self.prefixes
        if prefixes is None or x.shape[:-1] not in (prefixes.node.shape, (prefixes.node.numel(),)):
            return compute(x)
        distinct = x.reshape(-1, x.shape[-1]).index_select(0, prefixes.place)
        with overriding(self, "prefixes", None):
            result = compute(distinct[None] if x.ndim == 3 else distinct)

        def spread(y: Tensor) -> Tensor:
            return rows_at(y.flatten(0, -2), prefixes.node.reshape(x.shape[:-1]))

        return (spread(result[0]), *result[1:]) if isinstance(result, tuple) else spread(result)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.columns and weight.shape[1] == self.columns[0]:
            chosen = self.columns[1]
            weight, bias = weight[:, chosen], None if bias is None else bias[chosen]
        return self.once_each(lambda rows: affine(rows, weight, bias), x)


def _are_ordinary(x: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    return plain and weight.ndim == 2 and x.ndim >= 2


def _alike(before: Int[Tensor, " n"], stream: Float[Tensor, "n read d_model"]) -> Prefixes:
    """The tokens that have one prefix, numbered by `before`, and one stream from there on."""
    vectors = stream.flatten(0, 1).float().cpu().contiguous().numpy()
    whole = vectors.view(np.dtype((np.void, vectors[0].nbytes)))
    kinds = torch.from_numpy(np.unique(whole, return_inverse=True)[1]).view(stream.shape[:2])
    kinds[:, 0] += before * kinds.numel()
    return Prefixes.of(kinds, torch.full_like(before, stream.shape[1]))


class Shared(Plain):
    name = "the model's own modules, each prefix once"
    _kept: Kept | None = None

    def read(  # type: ignore[override]
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], sites: list[Site]
    ) -> dict[Site, Float[Tensor, "row read _width"]]:
        tokens, ends = tokens[:, : positions.max() + 1], positions.amax(1)
        kept = self._kept = self._kept or Kept(min(site.depth for site in sites))
        useful = kept.depth < self.backend.facts.layers and positions.shape[1] == 1
        entry = [Site.after(kept.depth)] * (useful and kept.depth <= max(s.depth for s in sites))
        prefixes = Prefixes.of(tokens, ends + 1)
        found = self._whole(tokens, prefixes, [*sites, *entry])
        for site in entry:
            kept.add(tokens, ends, prefixes.node, found[site].flatten(0, 1)[prefixes.place])
        return {site: at(found[site], positions) for site in sites}

    def prepare(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row read"], depth: int
    ) -> Resume:
        backend, device, lengths = self.backend, device_of(self.backend), positions[:, :1]
        assert isinstance(backend, Caching)
        width, end = int(lengths.max()), Site.after(backend.facts.layers)
        # Padded on the left, as for generation, so that every row goes on from the last column.
        source = torch.arange(width) - (width - lengths)
        node, place = prefixes = Prefixes.of(tokens[:, :width], lengths[:, 0])
        kept, entry = self._kept, Site.after(depth)
        earlier = kept.get(tokens, positions[:, -1]) if kept and kept.depth == depth else None
        if earlier is None:
            with torch.no_grad():
                earlier = self._whole(tokens[:, :width], prefixes, [entry])[entry]
        moved = place + width - lengths[place // width, 0]
        mask, source = (source >= 0).to(device), source.clamp(min=0)
        with self._sharing(Prefixes(node.gather(1, source), moved), []), torch.no_grad():
            cache = backend.prefill(
                tokens.gather(1, source).to(device), mask, depth, at(earlier, source)
            )
        last = node.gather(1, lengths - 1)[:, 0]
        new = tokens.gather(1, positions).to(device)
        mask = torch.cat([mask, torch.ones_like(new, dtype=torch.bool)], 1)

        def resume(rows: Tensor, site: Site, stream: Tensor, change: Change) -> Tensor:
            hooks = [] if site.between_blocks else [changing(site, change)]
            stream = change(stream) if site.between_blocks else stream
            run = partial(backend.extend, cache, rows, new[rows], mask[rows], site.depth, stream)
            # Rows may start alike and be edited alike, as when one step is added all over a chat.
            shares = site.between_blocks and stream.shape[1] > 1 and not stream.requires_grad
            with self._sharing(_alike(last[rows], stream) if shares else None, []):
                return collect(backend, run, [end], hooks)[end]

        return resume

    def logits(
        self, final: Float[Tensor, "n read d_model"], columns: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "n read out"]:
        with Products(columns=(self._vocabulary, slice(None) if columns is None else columns)):
            return self.backend.head(final)

    def weighing(self, weights: Float[Tensor, "n read vocab"]) -> Weigh:
        """Uncapped logits are linear in what the unembedding reads, so the weights go back to that
        once, and no edit needs a product with the vocabulary."""
        unembedding = self.backend.unembedding()
        origin = weights.new_zeros(*weights.shape[:2], self.backend.facts.d_model).requires_grad_()
        with torch.enable_grad(), Products():
            constant = torch.linalg.vecdot(unembedding(origin), weights)
            (back,) = torch.autograd.grad(constant.sum(), origin)

        def weigh(final: Tensor, rows: Tensor | slice) -> Tensor:
            def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
                normed.append(args[0])
                raise Done

            normed: list[Tensor] = []
            with unembedding.register_forward_pre_hook(stop), suppress(Done):
                self.backend.head(final)
            return torch.linalg.vecdot(normed[0], back[rows]) + constant.detach()[rows]

        return weigh

    def _whole(
        self, tokens: Int[Tensor, "row pos"], prefixes: Prefixes, sites: list[Site]
    ) -> dict[Site, Float[Tensor, "row pos _width"]]:
        run = partial(self.backend.forward, tokens.to(device_of(self.backend)))
        with self._sharing(prefixes, sites):
            return collect(self.backend, run, sites)

    @cached_property
    def _vocabulary(self) -> int:
        stream = self.backend.embedding().new_zeros(1, 1, self.backend.facts.d_model)
        return self.backend.head(stream).shape[-1]

    @cached_property
    def _slow_gelus(self) -> list[nn.Module]:
        """GPT-2's is eight operations in place of torch's one, and takes a fifth of a pass."""
        return [m for m in modules_of(self.backend) if type(m).__name__ == "NewGELUActivation"]

    @contextmanager
    def _sharing(self, prefixes: Prefixes | None, sites: list[Site]) -> Iterator[None]:
        products = Products(prefixes and prefixes.ready(device_of(self.backend)))
        tapped = {site.layer for site in sites if site.kind == "mlp_out"}

        def shared(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:  # Such an MLP adds the stream itself.
                return forward(*args, **kwargs)
            return products.once_each(forward, args[0])

        with ExitStack() as stack, products:
            for layer, mlp in enumerate(self.backend.mlps()):
                if mlp is not None and layer not in tapped:
                    stack.enter_context(overriding(mlp, "forward", partial(shared, mlp.forward)))
            for module in self._slow_gelus:
                stack.enter_context(
                    overriding(module, "forward", partial(gelu, approximate="tanh"))
                )
            yield
