"""The audit's rules: from figures to words. Every threshold of a verdict on a subspace is here."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

LEAST_DIFFERENCE = 1e-3  # Nats between the two sides' predictions.
LEAST_WHOLE_SWAP = 0.2
LEAST_SHARE = 0.5  # Of the swap that patching the whole vector gives.
MOST_COLLATERAL = 0.05  # Above that of a perfect patch, which is 0 unless factors are coupled.
MOST_CARRIED = 0.1  # Another factor's swap, when this subspace is patched from its donors.
STEERS, PARTLY_STEERS, READS = 0.5, 0.1, 0.5  # Two swaps and an R², which only choose words.

# What is scored: answers, the whole next token, two responses' log-odds, or nothing.
type Behaviour = Literal["answers", "next token", "responses", "none"]
type Outcome = Literal["pass", "fail", "confounded", "unscored", "unclear", "no evidence"]
REJECTED = ("no evidence", "confounded", "fail")  # Nothing is recommended with one of these.


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


class Controls(NamedTuple):
    """The figures of one factor that any subspace of it is held against."""

    difference: float  # KL between the sides' predictions.
    whole: float  # Swap of the whole vector.
    encode: float  # Swap of the default encode subspace.
    random: float  # Swap of a random subspace of the same rank.
    shuffled: float  # The largest steering effect of a direction fitted on shuffled labels.
    floor: float  # Collateral of a perfect patch.
    step: float  # The steering effect of the default encode subspace.
    random_step: float  # The same for the random subspace.
    kind: Behaviour
    agreement: float  # How far the donor raises the log-odds of its own answer; NaN without any.


class Figures(NamedTuple):
    r2: float
    swap: float
    effect: float
    effect_low: float  # The lower end of its interval.
    collateral: float
    confound: str | None
    carried: Mapping[
        str, float
    ]  # Each other factor's swap from its own donors; NaN if it has none.


def verdict(figures: Figures, controls: Controls) -> Verdict:
    """For a factor of which there is evidence."""
    if figures.confound:
        return Verdict("confounded", f"it is mostly {figures.confound}")
    if controls.kind == "none":
        return Verdict("unscored", "without groups or answers there is no behaviour to score")
    if controls.kind == "responses":
        return _on_responses(figures, controls)
    if not controls.difference >= LEAST_DIFFERENCE:
        return Verdict("unscored", "the model predicts the same for both sides")
    if controls.agreement < 0:
        reason = f"the model prefers the other answer, by {-controls.agreement / 2:.2f} in log-odds"
        return Verdict("fail", f"{reason}; are the answers exchanged?")
    if not controls.whole >= LEAST_WHOLE_SWAP:
        reason = f"even the whole vector here swaps only {controls.whole:z.2f}; try another layer"
        return Verdict("unscored", reason)
    bar, share = LEAST_SHARE * controls.whole, figures.swap / controls.whole
    amount = f"swap {figures.swap:z.2f}, {share:z.0%} of the whole vector's"
    if controls.kind == "next token" and max(figures.swap, controls.encode) < bar:
        reason = "no answers were given, and the next token depends mostly on other things"
        return Verdict("unscored", f"{reason} ({amount})")
    if carries := _carries(figures):
        return Verdict("fail", f"{_doing(figures.swap)} the factor, but {carries}")
    if controls.random >= bar:
        return Verdict("unclear", "a random subspace of this rank does as well")
    does = _doing(figures.swap)
    if not figures.swap >= bar:
        reads = "reads the factor, but" if figures.r2 >= READS else "reads the factor poorly, and"
        return Verdict("fail", f"{reads} {does.replace('partly', 'only partly')} it ({amount})")
    if not figures.effect > controls.shuffled:
        return Verdict("fail", "a step along it does no better than with shuffled labels")
    if figures.collateral > controls.floor + MOST_COLLATERAL:
        cost = f"collateral {figures.collateral:.3f}"
        return Verdict("fail", f"{does} the factor, but moves others too ({cost})")
    if not figures.r2 > 0:
        return Verdict("fail", _unreadable(figures))
    if untested := _untested(figures):
        return Verdict("pass", f"{does} the factor ({amount}; {untested})")
    return Verdict("pass", f"{does} the factor cleanly ({amount})")


def _carries(figures: Figures) -> str | None:
    others = {name: swap for name, swap in figures.carried.items() if swap > MOST_CARRIED}
    named = ", ".join(f"{name} (swap {swap:.2f})" for name, swap in others.items())
    return f"also carries {named}" if others else None


def _untested(figures: Figures) -> str | None:
    if not figures.carried:
        return "no other factor was tested"
    names = [name for name, swap in figures.carried.items() if math.isnan(swap)]
    return f"not tested against {', '.join(names)}" if names else None


def _unreadable(figures: Figures) -> str:
    return f"the factor cannot be read from it on held-out rows (R² {figures.r2:z.2f})"


def _on_responses(figures: Figures, controls: Controls) -> Verdict:
    """One prompt has no donor, so a step is judged, against the whole mean difference's."""
    shift = f"a step shifts the responses' log-odds by {figures.effect:+z.2f}"
    if not (figures.effect_low > 0 and figures.effect > controls.shuffled):
        return Verdict("fail", f"{shift}, which chance or shuffled labels could do")
    if not figures.effect >= LEAST_SHARE * controls.step:
        return Verdict("fail", f"{shift}, against {controls.step:+.2f} for the mean difference")
    if controls.random_step >= LEAST_SHARE * controls.step:
        return Verdict("unclear", "a random subspace of this rank does as well")
    if carries := _carries(figures):
        return Verdict("fail", f"{shift}, but it {carries}")
    if not figures.r2 > 0:
        return Verdict("fail", _unreadable(figures))
    return Verdict("pass", f"{shift} ({_untested(figures) or 'it carries no other factor'})")


def _doing(swap: float) -> str:
    return (
        "steers"
        if swap >= STEERS
        else "partly steers"
        if swap >= PARTLY_STEERS
        else "does not steer"
    )
