"""The public makers of text designs. Each takes a model, or just its tokenizer."""

from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import reader_of
from fwh_mi.data import grammar as built_in
from fwh_mi.data.design import Design
from fwh_mi.data.pair_files import Columns
from fwh_mi.data.pairs import pairs_design, split_pairs


def grammar(model: Model, seed: int = 0) -> Design:
    """Number, tense, negation and voice, fully crossed and read at a shared last token."""
    return built_in.crossed(reader_of(model), seed)


def post_style_grammar(model: Model, seed: int = 0) -> Design:
    """The same words in the post's style, where a pair changes more than its axis."""
    return built_in.post_style(reader_of(model), seed)


def read_pairs(
    source: object,
    model: Model,
    *,
    columns: Columns = None,
    orient: str | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
) -> Design:
    """A design from a path, a DataFrame, or a list of either, for a model or a tokenizer.

    `columns` names the column for any of a, b, axis, group, answer_a and answer_b. `orient` names
    a column that describes side a, as "case" or "case=singular"; pairs are turned so that all
    agree. `seed` picks the third of the groups that is held out. With `skip_bad_rows`, rows that
    would be refused are left out, and listed in the design's `notes`.

        >>> read_pairs("tense.csv", model, columns={"a": "before", "b": "after"})
    """
    sources = source if isinstance(source, list | tuple) else [source]
    split = split_pairs(sources, columns, orient, seed, skip_bad_rows)
    return pairs_design(split, reader_of(model))
