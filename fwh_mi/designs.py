"""The public makers of text designs. Each takes a model, or just its tokenizer."""

import json
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import reader_of
from fwh_mi.data import grammar as built_in
from fwh_mi.data.chats import Template
from fwh_mi.data.columns import Columns
from fwh_mi.data.design import Design
from fwh_mi.data.example_files import load_examples
from fwh_mi.data.examples import examples_design
from fwh_mi.data.layout import encode
from fwh_mi.data.pairs import pairs_design, split_pairs
from fwh_mi.data.tables import NESTED
from fwh_mi.data.utterances import Edited, Read, require_places, utterance


def grammar(model: Model, seed: int = 0) -> Design:
    """A design of 96 sentences in every combination of number, tense, negation and voice.

    `model` may be a tokenizer. `seed` draws the words, and the third that is held out.

        >>> Study(model, grammar(model), layer=9)
    """
    return built_in.crossed(reader_of(model), built_in.frames(seed))


def post_style_grammar(model: Model, seed: int = 0) -> Design:
    """A design of the same words as `grammar`, in pairs that differ in more than their factor.

    That is how the post has them, as in "She chased" against "She didn't chase".

    `model` and `seed` are as for `grammar`.
    """
    return built_in.post_style(reader_of(model), built_in.frames(seed))


def read_pairs(
    source: object,
    model: Model,
    *,
    columns: Columns = None,
    orient: str | None = None,
    read: Read | None = None,
    edit: Edited | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
    chat_options: Mapping[str, object] = frozendict(),
) -> Design:
    """A design from `source`, a path, a DataFrame or a list of them, for `model` or a tokenizer.

    `columns` names the column for any of a, b, axis, group, answer_a, answer_b, prompt, span_a and
    span_b. `orient` names a column that describes side a, as "case" or "case=singular"; pairs are
    turned so that all agree. The other arguments are as for `read_examples`.

        >>> read_pairs("tense.csv", model, columns={"a": "before", "b": "after"})
    """
    require_places(read, edit)
    split = split_pairs(_listed(source), columns, orient, seed, skip_bad_rows)
    return pairs_design(split, reader_of(model)._replace(chat_options=chat_options), read, edit)


def read_examples(
    source: object,
    model: Model,
    factors: str | Sequence[str],
    *,
    columns: Columns = None,
    read: Read | None = None,
    edit: Edited | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
    chat_options: Mapping[str, object] = frozendict(),
) -> Design:
    """A design from `source`, one labelled text per row: a path, a DataFrame or a list of them.

    `factors` names the label columns. One of over two different numbers is numeric, unless it is
    named as "column:category". `columns` names the column for any of text, prompt, response,
    messages, group, span and answer.

    `read` is "last", "span" (its last token), "difference" (the last token at which rows differ) or
    "mean" (over the span, or else the response or the text). The default is the span if there is
    one, the mean over a chat response, and otherwise the last token. `edit` is where interventions
    act: "read", "last", "span" or "all". Behaviour is always scored at the end of the text.

    `seed` picks the third of the groups that is held out. With `skip_bad_rows`, rows that would be
    refused are left out, and listed in the design's `notes`. `chat_options` go to the chat
    template, as in {"enable_thinking": False}.

        >>> read_examples("cities.csv", model, ["label"], columns={"group": "city"})
    """
    require_places(read, edit)
    examples = load_examples(_listed(source), factors, columns, seed, skip_bad_rows)
    return examples_design(
        examples, reader_of(model)._replace(chat_options=chat_options), read, edit
    )


def chat_tokens(
    model: Model,
    prompt: str | Sequence[Mapping[str, str]],
    chat_options: Mapping[str, object] = frozendict(),
) -> Int[Tensor, "1 pos"]:
    """A user's message, or a list of messages, as the tokens that a design has for that prompt.

    >>> model.generate(chat_tokens(model, "How was your day?"))
    """
    reader = reader_of(model)
    asked = utterance("", prompt if isinstance(prompt, str) else NESTED + json.dumps(prompt)).prompt
    return torch.tensor(
        encode(reader, [Template(reader.tokenizer, chat_options).prompt(asked)], bos=False)
    )


def _listed(source: object) -> Sequence[object]:
    return source if isinstance(source, list | tuple) else [source]
