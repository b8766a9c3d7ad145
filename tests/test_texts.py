"""Texts, chats and labels come out of a table as the user meant them."""

import copy
import json
import unicodedata
import warnings

import pandas as pd
import pytest
from test_examples import NAMES, moods
from transformers import AutoTokenizer

import fwh_mi as fwh
from fwh_mi.scores import plots
from fwh_mi.scores.tables import Matrix

# Each has one trait of a family's real template.
THINKING = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<assistant><think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}[start] {{ m.content }} [stop]{% else %} "
    "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
DATED = "Today is {{ strftime_now('%d %B %Y') }}. " + SPACED


@pytest.fixture(scope="module")
def tokenizer(small_folder):
    return AutoTokenizer.from_pretrained(small_folder)


def templated(tokenizer, template):
    own = copy.copy(tokenizer)
    own.chat_template = template
    return own


def spelt(design, row, start=0):
    return design.spell(design.tokens[row, start : design.positions[row, 0] + 1].tolist())


@pytest.mark.parametrize(
    ("template", "ending", "response"),
    [
        (THINKING, "<assistant><think></think>It is glad", "It is glad"),
        (SPACED, "[stop] It is glad", " It is glad"),
    ],
)
def test_a_response_is_where_its_own_template_puts_it(tokenizer, template, ending, response):
    design = fwh.read_pairs(moods(), templated(tokenizer, template))
    assert spelt(design, 1).endswith(ending)
    assert spelt(design, 1, design.starts[1]) == response


def test_a_template_takes_options_and_one_fixed_date(tokenizer):
    thinking, options = templated(tokenizer, THINKING), {"enable_thinking": False}
    assert tokenizer.decode(fwh.chat_tokens(thinking, "Hi", options)[0]).endswith("</think>")
    assert "enable_thinking" in fwh.read_pairs(moods(), thinking, chat_options=options).notes[-1]
    design = fwh.read_pairs(moods(), templated(tokenizer, DATED))
    assert spelt(design, 0).startswith("Today is 01 January 2026.")
    assert design.notes[-1] == "The chat template was given the date 2026-01-01."


def test_a_token_that_only_opens_a_turn_does_not_start_a_plain_text(tokenizer):
    frame = pd.DataFrame({"a": f"The {name} is", "b": f"The {name} was"} for name in NAMES)
    chatty = templated(
        tokenizer, "{% for m in messages %}{{ bos_token }}{{ m.content }}{% endfor %}"
    )
    chatty = copy.deepcopy(chatty)
    chatty.add_special_tokens({"bos_token": "<turn>"})
    chatty.add_bos_token = True  # As TransformerLens sets it.
    assert spelt(fwh.read_pairs(frame, chatty), 0).startswith("The")
    assert spelt(fwh.read_pairs(frame, tokenizer), 0).startswith("<|endoftext|>The")


def test_a_span_is_in_the_message_and_not_in_the_template(tokenizer):
    words = ["stop", "top", "op", "art", "start", "dog", "cat", "sun", "sea", "sky"]
    frame = pd.DataFrame({"prompt": word, "span": word, "y": n % 2} for n, word in enumerate(words))
    design = fwh.read_examples(frame, templated(tokenizer, SPACED), "y")
    assert {spelt(design, row) for row in range(10)} == {f"[start] {word}" for word in words}


def test_a_combining_mark_is_part_of_its_word(tokenizer):
    accented = unicodedata.normalize("NFD", "café")
    rows = [(f"The {accented} by the {name} cafe", "cafe", n % 2) for n, name in enumerate(NAMES)]
    design = fwh.read_examples(pd.DataFrame(rows, columns=["text", "span", "y"]), tokenizer, "y")
    assert design.positions[:, 0].equal(design.scored_at)


@pytest.mark.parametrize("ending", ["", "?"])
def test_an_answer_without_its_space_is_named_after_punctuation_too(tokenizer, ending):
    rows = [
        (f"The {n} is from{ending}", f"A {n} is from{ending}", "France", "Italy") for n in NAMES
    ]
    design = fwh.read_pairs(
        pd.DataFrame(rows, columns=["a", "b", "answer_a", "answer_b"]), tokenizer
    )
    assert "answers have no leading space" in design.notes[-1]


@pytest.mark.parametrize(
    "values", [["1.1", "1.10", "1.2"], ["007", "7", "12"], ["5", str(10**18 + 1), str(10**18 + 2)]]
)
def test_classes_that_are_equal_as_floats_stay_apart(tokenizer, values):
    frame = pd.DataFrame(
        {"text": f"The {n} {i}", "y": v} for n in NAMES for i, v in enumerate(values)
    )
    for factor in ("y:category", "y"):
        assert list(fwh.read_examples(frame, tokenizer, factor).factors["y"].levels) == values


def ages():
    ages = (8, 15, 23, 34, 45, 56, 67, 78)
    return pd.DataFrame(
        {"text": f"The {n} is {age}", "age": age, "group": n} for n in NAMES for age in ages
    )


@pytest.mark.parametrize("rows", [[44], range(0, 144, 5)], ids=["one", "a fifth"])
def test_a_wild_number_is_refused_with_its_row_or_skipped(tokenizer, rows):
    frame = ages()
    frame.loc[rows, "age"] = -999
    with pytest.raises(fwh.InputError, match=f"row {rows[0] + 1}: 'age' is -999, .* from 8 to 78"):
        fwh.read_examples(frame, tokenizer, "age")
    design = fwh.read_examples(frame, tokenizer, "age", skip_bad_rows=True)
    assert len(design.tokens) == 144 - len(rows)
    survey = ages().assign(age=lambda f: (f.index % 5).where(f.index > 1, f.index - 99))
    with pytest.raises(fwh.InputError, match="row 1: 'age' is -99"):
        fwh.read_examples(survey, tokenizer, "age")
    doubling = ages().assign(age=lambda f: 2 ** (f.index % 8))
    assert fwh.read_examples(doubling, tokenizer, "age").factors["age"].values.max() == 128


def test_each_row_is_scored_on_its_own_answer_with_a_donor_that_asks_the_same(tokenizer):
    forms = {"Today": (" is", " are"), "Yesterday": (" was", " were")}
    rows = [
        (f"{day} the {name}{ending} by the river", n, answers[n], name)
        for name in NAMES
        for day, answers in forms.items()
        for n, ending in enumerate(("", "s"))
    ]
    design = fwh.read_examples(
        pd.DataFrame(rows, columns=["text", "y", "answer", "group"]), tokenizer, "y"
    )
    days, factor = (
        [spelt(design, row, 1).split()[0] for row in range(len(rows))],
        design.factors["y"],
    )
    assert [tuple(design.spell([t]) for t in row) for row in factor.answers.tolist()] == [
        forms[d] for d in days
    ]
    assert all(days[base] == days[donor] for base, donor in factor.sets)


def test_json_keyed_by_row_or_by_column_gives_one_design(tokenizer, tmp_path):
    frame = pd.DataFrame({"text": f"A {name}", "y": n % 2} for n, name in enumerate(NAMES))
    for orient in ("index", "columns"):
        (tmp_path / "t.json").write_text(
            json.dumps(frame.set_axis(NAMES).to_dict(orient.replace("columns", "dict")))
        )
        found = fwh.read_examples(tmp_path / "t.json", tokenizer, "y")
        assert found.tokens.equal(fwh.read_examples(frame, tokenizer, "y").tokens)


def test_skipping_every_row_names_the_file_and_the_cause(tokenizer, tmp_path):
    pd.DataFrame({"a": NAMES, "b": NAMES, "text": "", "y": 1}).to_csv(tmp_path / "same.csv")
    with pytest.raises(fwh.InputError, match="every row is bad.*same.csv, row 2: .*identical"):
        fwh.read_pairs(tmp_path / "same.csv", tokenizer, skip_bad_rows=True)
    with pytest.raises(fwh.InputError, match="every row is bad.*same.csv, row 2: .*empty"):
        fwh.read_examples(tmp_path / "same.csv", tokenizer, "y", skip_bad_rows=True)


def test_a_label_is_drawn_in_a_font_that_has_it_or_is_given_a_key():
    names = ["单数", "\U00013000"]  # Few machines have a font for the hieroglyph.
    matrix = Matrix("Overlap", pd.DataFrame([[1, 0], [0, 1]], names, names))
    with warnings.catch_warnings(action="error"):
        figure = matrix.plot()
        plots.render(figure)
    drawn = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    for name, label in zip(names, drawn, strict=True):
        assert label == name or f"{label} is {name}" in plots.key_to(figure)
