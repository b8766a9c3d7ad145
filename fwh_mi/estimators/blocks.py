"""Independent blocks of directions in activations that have no labels.

ICA gives components that are as independent as can be. Those that still depend on each other form
a block. A block is a factor if its tails are light and it is found again in each half of the data.
"""

import warnings
from statistics import median
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize
lazy from sklearn.cluster import KMeans
lazy from sklearn.decomposition import FastICA
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.metrics import silhouette_score

from fwh_mi.geometry.moments import Spectrum

LEAST_SHARE = 0.005  # Of the variance, for a principal component to be searched.
ROWS_A_COMPONENT, ROWS_A_SPLIT = 48, 16  # For each component that ICA, or a split, searches.
MOST_COMPONENTS = 200  # No more can each hold that share.
ICA_ROWS, ICA_STEPS, ICA_STARTS = 16_384, 60, 3
LINKED = 0.25  # Summed squared cross-cumulants. The two sides of a belief's triangle give 0.6.
EXPLAINED = 0.15  # Of a component's variance, by the product of two louder ones.
FAINT = 0.25  # Of the variance of a block's leading direction.
# A factor takes a few values, or fills a bounded shape, so its tails are light. A Gaussian has 3;
# what marks a few rare inputs, such as one token, has far more.
MOST_KURTOSIS = 2.6
SPLIT_ROWS, SPLIT_STARTS, SPLIT_STEPS = 1024, 32, 8
# The smaller cluster's share of the rows. A third is one value of three, which ICA sees better.
LOPSIDED = (0.12, 0.29)
EVEN, HEAD_START = 0.4, 0.1  # A share over which a split is even, and what that is worth.
TWO_CLUSTERS = 0.8  # Of the variance, between them. Splitting a Gaussian gives 0.64.
STABLE = 0.9


class Block(NamedTuple):
    directions: Float[Tensor, "d k"]  # Orthonormal, loudest first.
    deviations: Float[Tensor, " k"]
    reader: Float[Tensor, "d k"]  # Gives its coordinates, free of the other blocks.
    stability: float = 0.0


def independent_blocks(
    x: Float[Tensor, "n d"], halvings: Bool[Tensor, "halving n"], join_products: bool, seed: int
) -> list[Block]:
    """Loudest first. Each of `halvings` marks rows that were drawn apart from the rest.

    With `join_products`, two components are one block if their product is a component too.
    """
    x = x - x.mean(0)
    covariance = (x.T @ x).double()
    variances, directions = Spectrum.of(covariance)
    count = int((variances > LEAST_SHARE * variances.sum()).sum())
    if count < 1 or _as_if_shuffled(covariance, len(x)):
        return []
    frame = directions[:, :MOST_COMPONENTS]
    x = x @ frame.float()
    whole = _blocks(x, count, join_products, seed)
    refound = [
        [
            _blocks(x[rows], count, join_products, seed + n)
            for n, rows in enumerate((half, ~half), 1)
        ]
        for half in halvings
    ]
    found = []
    for block in whole:
        loud = int((block.deviations**2 >= FAINT * block.deviations[0] ** 2).sum())
        for rank in range(loud, 0, -1):  # Its faintest directions may be the only unstable ones.
            leading = block.directions[:, :rank]
            if (stability := median(_stability(leading, halves) for halves in refound)) >= STABLE:
                parts = frame @ leading, block.deviations[:rank], frame @ block.reader[:, :rank]
                found.append(Block(*parts, stability))
                break
    return found


def beyond_tokens(
    blocks: list[Block], x: Float[Tensor, "n d"], tokens: Int[Tensor, " n"]
) -> list[Block]:
    """Without those that may be an accident of a small vocabulary.

    Both halves of the data hold the same tokens, so any pattern among random embeddings is stable
    too. Blocks that mostly follow the current token count only if they hold most of what does.
    """
    kinds, kind, counts = tokens.unique(return_inverse=True, return_counts=True)
    if len(kinds) > len(x) / 2:  # Few tokens are in both halves.
        return blocks

    def by_token(y: Tensor) -> float:
        sums = y.new_zeros(len(kinds), y.shape[1]).index_add_(0, kind, y)
        total = y.square().sum()
        within = (total - (sums.square().sum(1) / counts).sum()) / (len(y) - len(kinds))
        return float(total / len(y) - within)

    parts = [by_token(x @ block.reader.float()) for block in blocks]
    if sum(parts) >= by_token(x) / 2:
        return blocks
    return [
        b for b, part in zip(blocks, parts, strict=True) if part < b.deviations.square().sum() / 2
    ]


def clusters(points: Float[Tensor, "n k"], most: int, seed: int) -> Int[Tensor, " n"]:
    """By k-means, with the count that has the best silhouette."""

    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
    sample = points[order[:500]].numpy()
    counts = range(2, min(most, len(sample) - 1) + 1)
    fits = [KMeans(count, n_init=2, random_state=seed).fit(sample) for count in counts]
    if not fits:
        return torch.arange(len(points))
    best = max(fits, key=lambda fit: silhouette_score(sample, fit.labels_))
    return torch.from_numpy(best.predict(points.numpy())).long()


def _as_if_shuffled(covariance: Float[Tensor, "d d"], rows: int) -> bool:
    """Whether the coordinates are no more correlated than unrelated ones would be.

    Each would then pass for a factor of its own. The bound is Marchenko and Pastur's.
    """
    scale = covariance.diagonal().clamp(min=1e-30).rsqrt()
    largest = torch.linalg.eigvalsh(covariance * scale * scale[:, None])[-1]
    return bool(largest < 1.1 * (1 + (len(scale) / rows) ** 0.5) ** 2)


def _blocks(x: Float[Tensor, "n d"], count: int, join_products: bool, seed: int) -> list[Block]:
    x = x - x.mean(0)
    covariance = (x.T @ x).double() / len(x)
    whitening = _whitening(covariance, min(count, len(x) // ROWS_A_SPLIT))
    splits = whitening @ _lopsided(x[:: 1 + len(x) // SPLIT_ROWS] @ whitening.float()).double()
    outside = torch.eye(len(covariance)).double() - splits @ (covariance @ splits).T
    left = min(count - splits.shape[1], max(1, len(x) // ROWS_A_COMPONENT))
    whitening = outside @ _whitening(outside.T @ covariance @ outside, left)
    reader = torch.cat([splits, _unmixing(x, whitening, seed) if left else whitening], 1)
    mixing = covariance @ reader
    order = mixing.norm(dim=0).argsort(descending=True)
    reader, mixing = reader[:, order], mixing[:, order]
    blocks = []
    for members in _grouped(x @ reader.float(), join_products):
        directions, sizes, turn = torch.linalg.svd(mixing[:, members], full_matrices=False)
        blocks.append(Block(directions, sizes, reader[:, members] @ turn.T * sizes))
    return blocks


def _whitening(covariance: Float[Tensor, "d d"], count: int) -> Float[Tensor, "d k"]:
    """Gives the leading principal components, each with variance 1."""
    variances, directions = Spectrum.of(covariance)
    count = int((variances[:count] > 1e-8 * variances[0]).sum())
    return directions[:, :count] / variances[:count].sqrt()


def _unmixing(
    x: Float[Tensor, "n d"], whitening: Float[Tensor, "d count"], seed: int
) -> Float[Tensor, "d k"]:
    """The light-tailed components of the best of a few runs of ICA."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:ICA_ROWS]
    white = x[rows] @ whitening.float()
    # FastICA needs its own rows to be exactly white.
    again = torch.linalg.inv(torch.linalg.cholesky(torch.atleast_2d(white.T.cov()).double())).T
    white, tries = (white - white.mean(0)) @ again.float(), []
    for start in range(ICA_STARTS):
        ica = FastICA(whiten=False, max_iter=ICA_STEPS, random_state=(3 * seed + start) % 2**32)
        # Within a block any rotation is about as good, so it need not converge.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            turn = torch.from_numpy(ica.fit(white.numpy()).components_).float().T
        kurtosis = (white @ turn).square().square().mean(0)
        light = kurtosis < MOST_KURTOSIS
        tries.append((float((3 - kurtosis[light]).square().sum()), turn[:, light]))
    return whitening @ again @ max(tries, key=lambda each: each[0])[1].double()


def _lopsided(white: Float[Tensor, "n k"]) -> Float[Tensor, "k found"]:
    """Orthonormal directions along which the rows form two clusters of unequal size.

    At a fifth or a quarter of the rows such a component has a Gaussian's tails, and ICA is blind to
    it. So from many starts the rows are split in two, and the direction turned towards the split.
    """
    white = white - white.mean(0)
    rows, found = len(white), white.new_zeros(white.shape[1], 0)
    below = torch.arange(1, rows)[:, None]
    noise = torch.randn(SPLIT_STARTS, white.shape[1], generator=torch.Generator().manual_seed(0))
    starts = [torch.eye(white.shape[1]), white[:: 1 + rows // SPLIT_STARTS], noise]
    turn = normalize(torch.cat(starts)).T
    for _ in range(SPLIT_STEPS):
        sources = white @ turn
        ordered = sources.sort(0).values
        separation, cut = (ordered.cumsum(0)[:-1] ** 2 / (below * (rows - below))).max(0)
        turn = normalize(white.T @ (sources <= ordered.gather(0, cut[None])).float(), dim=0)
    share, lopsided = torch.minimum(cut + 1, rows - cut - 1) / rows, []
    # Clear even splits come first, since "both of two even factors" is an uneven one.
    order = (separation + HEAD_START * (share > EVEN)).argsort(descending=True)
    for n in order[separation[order] > TWO_CLUSTERS]:
        new = turn[:, n] - found @ (found.T @ turn[:, n])
        if new.norm() > 0.9:  # Otherwise it is largely made of splits that were found.
            found = torch.cat([found, normalize(new, dim=0)[:, None]], 1)
            lopsided.append(bool(LOPSIDED[0] < share[n] < LOPSIDED[1]))
    return found[:, torch.tensor(lopsided, dtype=torch.bool)]


def _grouped(sources: Float[Tensor, "n k"], join_products: bool) -> list[list[int]]:
    """Each component in turn, loudest first, joins the one block that it depends on, or starts one.

    One that depends on two blocks, or is the product of two components, is only an interaction.
    """
    rows, squares = len(sources), sources**2 - 1
    third, fourth = squares.T @ sources / rows, squares.T @ squares / rows
    links = third**2 + third.T**2 + fourth**2
    blocks: list[list[int]] = []
    for n in range(sources.shape[1]):
        kept = [member for block in blocks for member in block]
        products = ((sources[:, kept] * sources[:, n, None]).T @ sources[:, kept] / rows).triu(
            1
        ) ** 2
        linked = [block for block in blocks if links[n, block].sum() > LINKED]
        if kept and products.max() > EXPLAINED:
            pair = {kept[place] for place in divmod(int(products.argmax()), len(kept))}
            first, *others = (block for block in blocks if pair & set(block))
            if join_products or not others:
                blocks = [block for block in blocks if block not in others]
                first += [*(others[0] if others else ()), n]
        elif len(linked) == 1:
            linked[0].append(n)
        elif not linked:
            blocks.append([n])
    return blocks


def _stability(basis: Float[Tensor, "d k"], halves: list[list[Block]]) -> float:
    """The least overlap among it and its nearest block in each half, at its own rank."""
    if not all(halves):
        return 0.0
    rank = basis.shape[1]

    def agreement(a: Tensor, b: Tensor) -> float:
        return float((a.T @ b).square().sum() / rank)

    options = ([block.directions[:, :rank] for block in half] for half in halves)
    a, b = (max(half, key=lambda other: agreement(basis, other)) for half in options)
    return min(agreement(a, b), agreement(basis, a), agreement(basis, b))
