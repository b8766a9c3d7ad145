"""What a whole study gives, as it is stored in `results.json`.

A figure that is undefined is NaN here, and null in the file.
"""

from typing import NamedTuple, NotRequired, TypedDict

type Cells = list[list[float]]
type Plain = str | int | float | bool | None
type Angles = dict[str, list[dict[str, Plain]]]  # For each kind of probe, a row for each factor.
type Recipe = dict[str, Plain | dict[str, float]]


class FactorScores(TypedDict):
    r2: float
    variance_held: float
    e1: float
    swap: float
    collateral: float
    overlap_with_encode: float
    cosines_with_encode: list[float]
    rank: int
    estimator: str | None


class Scores(TypedDict):
    """One estimator's figures, as means over factors."""

    r2: float
    variance_held: float
    e1: float
    swap: float
    collateral: float
    overlap_with_encode: float
    overlap: float
    max_cosine: float
    isolation: float  # The largest entry off the diagonal.
    e4_off_diagonal: float
    e4_refit_off_diagonal: float
    orthogonalizing_loss: float
    per_factor: dict[str, FactorScores]
    matrices: dict[str, Cells]


class Chance(TypedDict):
    mean: float
    p95: float
    p95_of_largest: float


class Steering(TypedDict):
    curve: list[dict[str, Plain]]
    collateral_half_way: dict[str, float]


class Step(TypedDict):
    step: int
    gap: float
    per_factor: list[float]
    spread: NotRequired[float]  # The effective number of dimensions of the final state.


class Trained(TypedDict):
    converged: bool
    gap_closed: float
    gap_closed_per_factor: list[float]
    steps: int
    seconds: float
    chance_loss: float
    bayes_loss: float
    curve: list[Step]
    recipe: Recipe


class Measured(TypedDict):
    """What is measured on a toy and on its untrained twin alike."""

    encode: str
    dims: dict[str, int]
    cumulative_variance: list[float]
    r2: dict[str, float]
    ridge_penalty: dict[str, float]
    overlap_by_rank: list[float]
    estimators: dict[str, Scores]


Predicted = TypedDict(
    "Predicted", {"0.95": int, "0.99": int, "lower_bound": bool, "cumulative_variance": list[float]}
)


class WorldFacts(TypedDict):
    kind: str
    factors: list[str]
    vocabulary: int


class Answers(TypedDict):
    """The three questions of a toy's verdict."""

    separate: bool
    patching: bool
    belief: bool


class Discovered(TypedDict):
    """What was found with no labels, scored against the world."""

    count: int
    ranks: list[int]
    stability: list[float]
    overlap: dict[str, float]  # Each true factor's, with the found subspace that is matched to it.
    matches: dict[str, int]
    codebook: float  # The share of sub-tokens that are right.
    ends: list[list[list[str]]]  # For each subspace, texts at the ends of its directions.
    untrained_count: NotRequired[int]


class ToyResults(Measured):
    status: str
    world: WorldFacts
    settings: dict[str, Plain]
    training: Trained
    site: str
    own_dims: int
    predicted: dict[str, Predicted]
    vary_one_dims: dict[str, int]
    collateral_floor: float
    chance: dict[str, Chance]
    reliability: dict[str, float]
    steering: dict[str, Steering]
    ridge_path: list[dict[str, Plain]]
    untrained: Measured
    leaks: Cells
    angles: Angles
    writers: dict[str, dict[str, float]]  # By factor, and by layer and kind of part.
    ablation: Cells
    discovery: Discovered
    answers: Answers | None
    verdict: str | None


class Geometry(TypedDict):
    """Matrices are in the order of `axes`. An axis of which there is no evidence has no figures."""

    axes: list[str]
    sides: dict[str, list[str]]  # The names of the values; none for a number.
    evidence: dict[str, float]
    directed: dict[str, bool]
    cos: Cells
    cos_interval: list[list[tuple[float, float]]]
    abs_cos: Cells
    abs_cos_interval: list[list[tuple[float, float]]]
    ridge_r2: dict[str, float]
    reliability: dict[str, float]
    chance: dict[str, Chance]
    notes: list[str]


class Depth(TypedDict):
    layer: int
    ridge_r2: dict[str, float]
    abs_cos: Cells
    overlap: float
    swap: dict[str, float]


class Dose(TypedDict):
    """One layer and strength of steering. The damage, `kl` and `loss`, is in nats per token."""

    layer: int
    strength: float
    effect: float
    kl: float
    loss: float


class Recommended(Dose):
    """The chosen setting, scored on data that played no part in the choice."""

    by: float  # The strength, with the sign that `steer` takes.
    effect_interval: tuple[float, float]
    random: float  # The largest effect, either way, of a few random vectors of that length.
    verdict: str  # The audit's, on the direction at this layer.
    works: bool


class Generation(TypedDict):
    prompt: str
    unsteered: str
    steered: str


class Tuned(TypedDict):
    towards: str
    budget: float
    curve: list[Dose]
    best: Recommended | None
    samples: list[Generation]


class Traced(TypedDict):
    """Each table has a row for the embedding and for each layer, and a column for each word."""

    words: list[str]
    written: Cells
    alignment: Cells
    estimate: Cells
    patched: Cells  # Undefined where no real patch was run.


class AxesResults(Geometry):
    model: str
    layer: int
    site: str
    place: str
    seed: int
    routes: dict[str, str]
    pairs_scored: dict[str, int]
    has_answers: list[str]
    encode: str
    estimators: dict[str, Scores]
    audit: list[dict[str, Plain]]
    steering: dict[str, Steering]
    flips: list[dict[str, Plain]]
    by_layer: list[Depth]
    tuning: dict[str, Tuned]
    angles: Angles
    traces: dict[str, Traced]
    discovery: NotRequired[Discovered]
    post_style: NotRequired[Geometry]
    verdict: str


class Unlabelled(TypedDict):
    model: str
    site: str
    discovery: Discovered


class Judged(TypedDict):
    what: str
    mean: float
    least: float
    most: float
    cells: int
    range: list[float]
    holds: bool | None


class Scored(TypedDict):
    claim: str
    published: str
    verdict: str
    checks: list[Judged]


type Row = dict[str, object]
"""One cell of a sweep: its settings and its headline figures, which differ by kind of cell."""


class SweepResults(TypedDict):
    rows: list[Row]
    varied: list[str]
    scoreboard: NotRequired[list[Scored]]


class Beliefs(NamedTuple):
    """Held-out beliefs, and what the probe reads. They are drawn, and not stored."""

    true: Cells
    recovered: Cells
