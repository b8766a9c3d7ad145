"""One factor: a generalized hidden Markov model, and its exact filter."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fwh_mi.errors import require, require_range
from fwh_mi.geometry.subspace import as_float64
from fwh_mi.settings import MAX_ALPHABET, MAX_STATES

TOLERANCE = 1e-9


class GHMM:
    """A process given by `operators[token][from][to]` and a start row vector.

    With `u` the right eigenvector of the summed operators for eigenvalue 1, a belief `v` is scaled
    so that `v u = 1`, and `P(token | v) = v operators[token] u`. `start` defaults to the stationary
    belief.

    `name` labels the factor in tables and files.
    """

    def __init__(self, operators: object, start: object = None, name: str = "factor") -> None:
        self.name = name
        self.operators: Float[Tensor, "token state state"] = as_float64(
            operators, "operators"
        ).clone()
        shape = list(self.operators.shape)
        require(
            len(shape) == 3 and shape[1] == shape[2],
            f"operators must be [token][from][to] with square matrices, not of shape {shape}",
        )
        self.alphabet, self.states = shape[:2]
        require_range("the number of tokens", self.alphabet, 2, MAX_ALPHABET)
        require_range("the number of states", self.states, 1, MAX_STATES)

        step = self.operators.sum(0)
        ones = torch.ones(self.states, dtype=torch.float64)
        is_hmm = torch.allclose(step @ ones, ones, rtol=0, atol=TOLERANCE)
        self.unit: Float[Tensor, " state"] = ones if is_hmm else _fixed_vector(step)
        start = _fixed_vector(step.T) if start is None else as_float64(start, "start").clone()
        require(start.shape == ones.shape, f"start must hold {self.states} numbers, one a state")
        require(abs(start @ self.unit) > TOLERANCE, "start has zero total probability")
        mass = start @ self.unit  # Left alone if it is 1, so that a stored start loads bit for bit.
        self.start: Float[Tensor, " state"] = start if abs(mass - 1) < 1e-14 else start / mass
        self.prefixes(length=8, most=4096)  # Operators may be negative; probabilities may not.

    def prefixes(
        self, length: int, most: int
    ) -> list[tuple[Float[Tensor, "_prefix"], Float[Tensor, "_prefix token"]]]:
        """P(prefix) and P(next token | prefix) at each position, while `most` prefixes cover it."""
        levels: list[tuple[Tensor, Tensor]] = []
        mass = self.start[None]
        while len(levels) < length and len(mass) <= most:
            moved = torch.einsum("ps,xst->pxt", mass, self.operators)
            weight, joint = mass @ self.unit, moved @ self.unit
            chances = _checked(joint / weight[:, None], self.name)
            levels.append((weight, chances))
            mass = moved[chances > TOLERANCE]
        return levels

    def spec(self) -> dict[str, object]:
        """The factor as plain data, as a world file holds it."""
        operators, start = self.operators.tolist(), self.start.tolist()
        return {"name": self.name, "operators": operators, "start": start}

    def __repr__(self) -> str:
        return f"GHMM({self.name!r}, {self.alphabet} tokens, {self.states} states)"


def mess3(x: float = 0.15, a: float = 0.6) -> GHMM:
    """Three states: move to each other one with probability `x`, then show it with `a`."""
    require_range("mess3's x", x, 0, 0.5)
    require_range("mess3's a", a, 0, 1)
    eye = torch.eye(3, dtype=torch.float64)
    move, emit = eye * (1 - 2 * x) + (1 - eye) * x, eye * a + (1 - eye) * (1 - a) / 2
    return GHMM(torch.einsum("ij,jk->kij", move, emit), [1, 1, 1], "mess3")


def bloch_walk(alpha: float = 1.0, beta: float = 3.0) -> GHMM:
    """A four-token factor: a qubit measured weakly along one of two axes.

    Its beliefs `(1, b1, b2)` fill a disc. The nearer `alpha` is to `beta`, the more each token
    tells.
    """
    require(alpha > 0 and beta > 0, "the Bloch walk's alpha and beta must be above 0")
    g = 1 / (4 * (alpha**2 + beta**2))
    c, m, q = 2 * alpha * beta * g, (alpha**2 - beta**2) * g, 1 / 4
    operators = [[[q, 0, s], [0, m, 0], [s, 0, q]] for s in (c, -c)]
    operators += [[[q, s, 0], [s, q, 0], [0, 0, m]] for s in (c, -c)]
    return GHMM(operators, [1, 0, 0], "bloch")


def walk(
    variants: Sequence[GHMM],
    choice: Int[Tensor, "batch pos"],
    given: Int[Tensor, "batch pos"],
    draws: Float[Tensor, "batch pos"] | None = None,
) -> tuple[
    Int[Tensor, "batch pos"],
    Float[Tensor, "batch pos state"],
    Float[Tensor, "batch pos variant token"],
]:
    """Filter one factor whose operators at each step are `variants[choice]`.

    Where `given` is -1 the token is sampled with the uniform `draws`. Returns the tokens, the
    belief after each, and P(token | earlier tokens, variant) before each.
    """
    first = variants[0]
    operators = torch.stack([variant.operators for variant in variants])
    readout = operators @ first.unit
    rows = torch.arange(len(given))
    belief = first.start.expand(len(given), -1)
    tokens, beliefs, tables = [], [], []
    for pos in range(given.shape[1]):
        table = torch.einsum("bs,vxs->bvx", belief, readout)
        token, chances = given[:, pos], table[rows, choice[:, pos]]
        if draws is not None:
            drawn = (chances.cumsum(-1)[:, :-1] <= draws[:, pos, None]).sum(-1)
            token = torch.where(token < 0, drawn, token)
        moved = (belief[:, None] @ operators[choice[:, pos], token])[:, 0]
        # After a token of probability 0 there is no belief; NaN marks that.
        belief = moved / chances[rows, token, None]
        tokens.append(token)
        beliefs.append(belief)
        tables.append(table)
    checked = _checked(torch.stack(tables, 1), first.name)
    return torch.stack(tokens, 1), torch.stack(beliefs, 1), checked


def _checked(chances: Float[Tensor, "*shape"], name: str) -> Float[Tensor, "*shape"]:
    chances = chances.nan_to_num(0, 0, 0)
    lowest = float(chances.min())
    require(
        lowest > -1e-6,
        f"the operators of {name!r} do not define a process: a token gets probability {lowest:.3g}",
    )
    return chances.clamp(min=0)


def _fixed_vector(step: Float[Tensor, "state state"]) -> Float[Tensor, " state"]:
    """The vector with `step @ vector == vector`, its largest entry scaled to 1."""
    _, singular, right = torch.linalg.svd(step - torch.eye(len(step)))
    count = int((singular < TOLERANCE).sum())
    require(
        count > 0,
        "the operators do not define a process: their sum has no eigenvalue 1, so probabilities "
        "would not add to 1 (for an HMM, each row of the sum must add to 1)",
    )
    require(count == 1, "the operators' sum has eigenvalue 1 more than once; give an HMM a start")
    return right[-1] / right[-1, right[-1].abs().argmax()]
