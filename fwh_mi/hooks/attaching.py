"""Putting hooks on a model, and telling them where their tokens are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial

from jaxtyping import Float
from torch import Tensor

from fwh_mi.backends.inspection import fingerprint, has_biases, require_summed
from fwh_mi.backends.lens import called_by_bridge
from fwh_mi.backends.protocol import Backend, Hook, Inputs, Model
from fwh_mi.backends.registry import backend_of
from fwh_mi.backends.state import uncompiled
from fwh_mi.errors import InputError, require, require_type
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace
from fwh_mi.hooks.passes import USE_APPLIED, Pass, Tracker


class SiteHook:
    """The function of a `(site, function)` pair. `applied` also tells it of each pass."""

    def __init__(self, site: Site, subspaces: Sequence[Subspace] = ()) -> None:
        self.site, self.subspaces = site, subspaces
        self.uses_mean = False
        """Whether it sets anything to the mean of its subspaces, or measures from there."""

    def __call__(
        self, activation: Float[Tensor, "batch pos ..."], hook: object, now: Pass | None = None
    ) -> Tensor | None:
        head, heads = self.site.head, activation.shape[2]
        require(head is None or head < heads, f"the heads at {self.site.hook} are 0 to {heads - 1}")
        result = self.run(self.site.take(activation), now or Pass.unseen(*activation.shape[:2]))
        if result is not None and self.site.kind == "resid_mid" and now is None:
            require(
                not called_by_bridge(),
                f"on a TransformerBridge this edit would miss the stream; {USE_APPLIED}",
            )
        return None if result is None else self.site.put(activation, result)

    def run(self, x: Float[Tensor, "batch pos width"], now: Pass) -> Tensor | None:
        raise NotImplementedError

    def report(self, now: Pass, complaint: str | None) -> None:
        """Have `applied` refuse these texts if they end as they are now."""
        now.texts.missed.pop(self, None)
        if complaint:
            require(now.texts.seen_by_model, complaint)
            now.texts.missed[self] = complaint

    def pair(self) -> Hook:
        return self.site.hook, self


@contextmanager
def applied(model: Model, *hooks: Hook) -> Iterator[None]:
    """Run `hooks` in every pass of `model` until the block ends, generation included.

    The model is a HookedTransformer, a TransformerBridge or a Hugging Face causal model. The hooks
    learn each token's position from its mask and cache, so padding and caching change nothing. A
    hook that cannot fire, a position that is never reached and another model's subspace are
    refused.

        >>> with applied(model, steer(tense, by=1, positions="generated")):
        ...     model.generate("The boats")
    """
    with attached(backend_of(model), hooks):
        yield


@contextmanager
def attached(backend: Backend, hooks: Sequence[Hook]) -> Iterator[None]:
    for hook in hooks:
        require_type(hook, tuple, "hooks one by one, as in applied(model, *hooks)")
    ours = [function for _, function in hooks if isinstance(function, SiteHook)]
    _require_fit(backend, ours)
    tracker, passes, fired = Tracker(backend), list[Pass](), set[str]()
    expected = {name for name, _ in hooks if _fires_in_every_pass(name)}

    @contextmanager
    def observe(inputs: Inputs) -> Iterator[None]:
        passes.append(tracker.begin(inputs))
        fired.clear()
        try:
            yield
        finally:
            passes.pop()
        if inputs.whole and (silent := expected - fired):
            raise InputError(
                f"the model ran without passing {min(silent)}, as HookedTransformer.generate does "
                "hook_embed; use another site, such as blocks.0.hook_resid_pre"
            )

    def told(name: str, function: Callable[..., Tensor | None]) -> Hook:
        def run(activation: Tensor, hook: object) -> Tensor | None:
            fired.add(name)
            if isinstance(function, SiteHook):
                return function(activation, hook, passes[-1] if passes else None)
            return function(activation, hook=hook)

        return name, run

    watching = backend.watching(observe) if hooks else nullcontext()
    with backend.attached([told(*hook) for hook in hooks]), watching, uncompiled():
        yield
    tracker.finish()


def _require_fit(backend: Backend, hooks: Sequence[SiteHook]) -> None:
    """Refuse hooks that would not mean on this model what they do where they were made."""
    with backend.attached([(hook.site.hook, hook) for hook in hooks if not hook.site.in_stream]):
        pass  # It refuses a site that the model lacks.
    require_summed(backend, [hook.site for hook in hooks])
    here = cache(partial(fingerprint, backend))
    for hook in hooks:
        for subspace in hook.subspaces:
            if subspace.fingerprint is None:
                continue
            subspace.check_model(backend.facts.name, here(subspace.site))
            # Format 2 did not say whether value biases had been folded out of a head's output.
            unsure = subspace.fingerprint.stream is None and subspace.site.head is not None
            require(
                not (
                    unsure and hook.uses_mean and backend.facts.reads_text and has_biases(backend)
                ),
                "this head's subspace was stored by version 0.1, and its mean depends on how the "
                "model was loaded; give it this model's with study.calibrate(subspace)",
            )


def _fires_in_every_pass(name: str) -> bool:
    """Other hook points, such as an expert's, need not."""
    with suppress(InputError):
        return bool(Site(name))
    return False
