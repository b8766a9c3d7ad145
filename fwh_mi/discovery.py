"""Finding a model's factors from its inputs alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from fwh_mi.backends.inspection import fingerprint
from fwh_mi.backends.prefixes import distinct
from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import backend_of, reader_of
from fwh_mi.backends.runner import Runner
from fwh_mi.data.design import Design
from fwh_mi.data.layout import Layout, Text
from fwh_mi.data.utterances import Utterance
from fwh_mi.errors import require, require_range
from fwh_mi.estimators.blocks import Block, beyond_tokens, clusters, independent_blocks
from fwh_mi.estimators.readings import Readings
from fwh_mi.geometry.site import Site
from fwh_mi.geometry.subspace import Subspace, Units
from fwh_mi.scores.tables import Table
from fwh_mi.study import Study

LEAST_ROWS, MOST_ROWS = 96, 50_000
SMALL_VOCABULARY, LARGEST_ALPHABET = 20_000, 10
# With few rows one halving is luck, so the median of several is taken.
MOST_HALVINGS, HALVING_ROWS = 5, 4000
SHOWN = 3
PER_ROW = ("tokens", "positions", "groups", "held_out", "starts", "ends", "edited", "replies")


@dataclass(frozen=True, repr=False, eq=False)
class Discovery(Table):
    """A row for each factor that was found, by the variance along its first direction."""

    site: Site
    subspaces: list[Subspace]
    """Their values, for `steer`, are standard deviations from the mean along each direction."""
    codebook: Int[Tensor, "token factor"] | None
    """For a small vocabulary, each token's sub-token in each factor; -1 for a start token."""
    examples: list[list[list[str]]]
    """For texts: for each subspace, those at the low and the high end of each of its directions."""

    @property
    def count(self) -> int:
        return len(self.subspaces)

    @property
    def stability(self) -> list[float]:
        """Each subspace's overlap with itself, found anew in two halves of the data."""
        return self.frame["stability"].tolist()


def discover(
    model: Model,
    tokens: Int[Tensor, "batch pos"] | Sequence[str],
    layer: int | None = None,
    *,
    site: str | None = None,
    join_products: bool | None = None,
    seed: int = 0,
) -> Discovery:
    """The independent factors in `model`'s activations on these inputs, found with no labels.

    `tokens` is a table of ids, read at every position but the first, or texts, each read at its
    last token. `layer` defaults to the last for a toy, and to three quarters of the depth for a
    language model; or give any `site` that a `Study` takes. If nothing is stable between halves of
    the inputs, `subspaces` is empty.

    Two directions whose product the model also holds may be one factor of four values, or two that
    interact; activations cannot say which. `join_products` takes them as one. It is the default for
    a toy, but not for a language model, which holds the products of many features.

    `seed` fixes the halves and the starts of the search.

        >>> found = discover(run.model, world.tokens(world.sample(4000))[:, :-1])
        >>> found.count, found.subspaces[0], found.codebook
    """
    backend = backend_of(model)
    facts = backend.facts
    where = Site.chosen(
        facts.layers, layer, site, facts.layers * 3 // 4 if facts.reads_text else None
    )
    require_range("seed", seed, 0, 2**31)
    design = _of_ids(tokens) if isinstance(tokens, Tensor) else _of_texts(model, tokens)
    return _discovered(Runner(backend, design, [where]), seed, join_products)


def discover_unlabelled(study: Study) -> Discovery:
    """In a study's own texts, each once, read where the study reads them."""
    design = study.design
    rows = distinct(design.tokens, design.positions)
    kept = {
        key: value[rows]
        for key, value in vars(design).items()
        if key in PER_ROW and value is not None
    }
    bare = replace(design, factors={}, **kept)
    return _discovered(
        Runner(study.runner.backend, bare, [study.site]), study.seed, None, study.readings.raw(rows)
    )


def require_enough(readings: int) -> None:
    require(
        readings >= LEAST_ROWS,
        f"there are {readings} different readings; discovery needs {LEAST_ROWS}",
    )


def _discovered(
    runner: Runner, seed: int, join_products: bool | None, x: Tensor | None = None
) -> Discovery:
    design, facts, (site,) = runner.design, runner.backend.facts, runner.sites
    require_enough(design.positions.numel())
    x = runner.read_all()[site] if x is None else x
    join = not facts.reads_text if join_products is None else join_products
    centre = facts.ignores_mean and site.centrable
    readings = Readings(
        design, site, x, centre, facts.name, fingerprint(runner.backend, site), seed
    )
    means, ordinary = readings.x.mean(0), readings.x.norm(dim=-1) <= readings.sinks.norm
    generator = torch.Generator().manual_seed(seed)
    count = min(MOST_HALVINGS, max(1, HALVING_ROWS // ordinary.numel()))
    halvings = torch.stack(
        [torch.randperm(len(x), generator=generator) % 2 == 0 for _ in range(count)]
    )
    rows = readings.x - means  # Each position has its own mean, or position would be a factor.
    blocks = independent_blocks(rows[ordinary], halvings[:, ordinary.nonzero()[:, 0]], join, seed)
    if not design.text:
        blocks = beyond_tokens(blocks, rows[ordinary], design.tokens[:, 1:][ordinary])
    subspaces = [_subspace(readings, block, n) for n, block in enumerate(blocks)]
    examples = [_ends(design, rows[:, 0] @ b.reader.float()) for b in blocks if design.text]
    total = float(rows[ordinary].square().sum(1).mean())
    frame = pd.DataFrame(
        [
            (len(b.deviations), float(b.deviations.square().sum()) / total, b.stability)
            for b in blocks
        ],
        columns=["rank", "variance", "stability"],
    )
    for n, end in enumerate(("low end", "high end") if examples else ()):
        frame[end] = [found[n][0] for found in examples]
    title = (
        f"{len(blocks)} independent factor(s) at {site}"
        if blocks
        else f"No evidence of independent factors at {site}"
    )
    codebook = _codebook(runner, blocks, seed) if blocks and not facts.reads_text else None
    return Discovery(title, frame, site, subspaces, codebook, examples)


def _of_ids(tokens: Tensor) -> Design:
    require(
        tokens.ndim == 2 and tokens.shape[1] > 1 and tokens.dtype in (torch.int32, torch.int64),
        "tokens must be integer ids, [batch, pos], with two positions or more",
    )
    tokens = tokens[: max(2, MOST_ROWS // (tokens.shape[1] - 1))].cpu().long()
    rows, positions = torch.arange(len(tokens)), torch.arange(1, tokens.shape[1])
    return Design(tokens, positions.expand(len(rows), -1), rows, rows < 0, {})


def _of_texts(model: Model, texts: Sequence[str]) -> Design:
    listed = isinstance(texts, Sequence) and not isinstance(texts, str)
    require(
        listed and texts and all(isinstance(t, str) for t in texts),
        "give a tensor of ids, or a list of texts",
    )
    numbers = {text: n for n, text in enumerate(texts)}  # A repeat would be stable between halves.
    given = [
        Text(Utterance(t), n, False, f"text {n}") for t, n in list(numbers.items())[:MOST_ROWS]
    ]
    layout = Layout(reader_of(model), given)
    return layout.design({}, (), [(end, end) for end in layout.ends], None)


def _subspace(readings: Readings, block: Block, number: int) -> Subspace:
    units = Units(torch.zeros_like(block.deviations), block.deviations.diag())
    origin = replace(readings.origin, factor=f"found_{number}", estimator="discover")
    found = Subspace(block.directions, readings.site, readings.x.mean((0, 1)), units, origin)
    found.sinks, found.fingerprint = readings.sinks, readings.fingerprint
    return found


def _ends(design: Design, coordinates: Tensor) -> list[list[str]]:
    def text(row: int) -> str:
        return design.spell(
            design.tokens[
                row, design.bos : design.scored_at[row].maximum(design.positions[row, 0]) + 1
            ].tolist()
        )

    orders = [column.argsort().tolist() for column in coordinates.T]
    return [list(map(text, end[:SHOWN])) for order in orders for end in (order, order[::-1])]


def _codebook(runner: Runner, blocks: list[Block], seed: int) -> Int[Tensor, "token factor"] | None:
    """After one token a factor has as many states as sub-tokens, so each is a cluster."""
    tokens, (site,) = runner.design.tokens, runner.sites
    if tokens.max() >= SMALL_VOCABULARY or (tokens[:, 0] != tokens[0, 0]).any():
        return None
    ids = torch.arange(int(tokens.max()) + 1)
    ordinary = (ids != tokens[0, 0]) | (tokens[:, 1:] == tokens[0, 0]).any()
    inputs = torch.stack([tokens[0, 0].expand_as(ids), ids], 1)[ordinary]
    x = runner.read(inputs, torch.ones_like(inputs[:, :1]), [site])[site][:, 0]
    codes = torch.full((len(ids), len(blocks)), -1)
    found = [clusters(x @ block.reader.float(), LARGEST_ALPHABET, seed) for block in blocks]
    codes[ordinary] = torch.stack(found, 1)
    return codes
