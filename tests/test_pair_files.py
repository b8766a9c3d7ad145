import csv
import io
import json
import random
import re

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi.data.grammar import frames
from fwh_mi.data.lexicon import NOUNS, VERBS
from fwh_mi.data.pair_files import load_pairs
from fwh_mi.data.pairs import split_pairs

HEADER = ["a", "b", "answer_a", "answer_b"]
ROWS = [[f"The {noun.singular}", f"The {noun.plural}", " is", " are"] for noun in NOUNS[:20]]
AWKWARD = [
    ["NA", "null", " 007", " 1.50"],
    ['Zoë said, "no";\nthen', "a\tb, é", " is", " are"],
    *ROWS,
]


def delimited(rows, separator=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows(rows)
    return text.getvalue().encode()


def workbook(rows, other=("Notes on another sheet",)):
    book, data = Workbook(), io.BytesIO()
    book.active.append(other)
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append(row)
    book.save(data)
    return data.getvalue()


def load(tmp_path, name, data, **options):
    (tmp_path / name).write_bytes(data)
    return load_pairs(tmp_path / name, **options)


TABLE, RECORDS = [HEADER, *AWKWARD], [dict(zip(HEADER, row, strict=True)) for row in AWKWARD]
SAVED = {
    "plain.csv": delimited(TABLE),
    "excel.csv": b"\xef\xbb\xbf" + delimited(TABLE, ";", "\r\n"),
    "tabs.txt": delimited(TABLE, "\t"),
    "HEADER.CSV": delimited([[" A", "B ", "Answer A", "ANSWER-B"], *AWKWARD]),
    "title.csv": delimited([["My pairs; draft, 2"], [], HEADER, ["", ""], *AWKWARD, []], "\t"),
    "twice.csv": delimited([*TABLE[:5], HEADER, *TABLE[5:]]),
    "circuits.json": "\n".join(
        json.dumps(
            dict(
                zip(
                    ["clean_prefix", "patch_prefix", "clean_answer", "patch_answer"],
                    row,
                    strict=True,
                )
            )
        )
        for row in AWKWARD
    ).encode(),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "pairs": RECORDS}).encode(),
    "columns.json": pd.DataFrame(RECORDS).to_json().encode(),
    "book.xlsx": workbook([["Title"], [], *TABLE]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_however_saved_gives_its_cells_as_text(tmp_path, name):
    pairs = load(tmp_path, name, SAVED[name])
    assert [[*pair.texts, *pair.answers] for pair in pairs] == AWKWARD
    assert {pair.axis for pair in pairs} == {name.split(".")[0]}


def test_a_space_after_each_comma_changes_nothing(tmp_path):
    typed = "\n".join(", ".join(row) for row in [HEADER, *ROWS]).encode()
    assert [[*pair.texts, *pair.answers] for pair in load(tmp_path, "x.csv", typed)] == ROWS


def test_column_names_of_the_field_and_of_the_user(tmp_path):
    for header in (
        ["sentence_good", "sentence_bad"],
        ["grammatical", "ungrammatical"],
        ["negative", "positive"],
    ):
        assert load(tmp_path, "x.csv", delimited([header, ["one", "two"]]))[0].texts == (
            "one",
            "two",
        )
    frame = pd.DataFrame({"After it": ["two"], "before": [1]})
    assert load_pairs(frame, {"a": "before", "b": "after it"})[0].texts == ("1", "two")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.csv", b"", "x.csv is empty"),
        ("x.csv", b"left,right\n1,2", "needs columns 'a' and 'b'.*'left', 'right'"),
        ("x.csv", b'a,b\n"1\n1",2\n\n3,', "x.csv, row 5: the cell in 'b' is empty"),
        ("x.csv", b"a,b\nsame,same", "row 2: the two sides are identical"),
        ("x.csv", b"a,b\nWell, no,yes", "row 2: more cells than columns"),
        ("x.csv", b'a,b\n"open,2\n3,4', "row 2"),
        ("x.csv", b"a,b,A\n1,2,3", "two columns named 'a'"),
        ("x.csv", b"a,b,answer_a\n1,2,3", "both answer_a and answer_b"),
        ("x.csv", "a,b\né,2".encode("cp1252"), "not UTF-8"),
        ("x.csv", b"a,b\n1,2\n3,4", "too few pairs; 'x' has 2"),
        (
            "x.csv",
            delimited([HEADER, *ROWS, ["x ", "y", " is", " are"]]),
            "row 22: a text ends in a space",
        ),
        ("x.jsonl", b'{"a": "1", "b": "2"}\n\n{"a": "1"}', "row 3: the cell in 'b' is empty"),
        ("x.json", b'[{"a": ["1"], "b": "2"}]', "row 1: .* not text"),
        ("x.json", b'[{"a": ', "not valid JSON"),
        ("x.xlsx", b"a,b", "not an xlsx"),
        pytest.param(
            "x.xlsx", workbook(TABLE, ["a", "bb"]), "sheet 'Sheet' needs columns", id="tab"
        ),
    ],
)
def test_bad_files_are_refused_with_file_and_row(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(fwh.InputError, match=message):
        split_pairs([tmp_path / name], None, None, 0)


@settings(max_examples=300)
@given(
    st.sampled_from(list(SAVED)), st.integers(0, 6000), st.integers(0, 40), st.binary(max_size=4)
)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path_factory, name, at, lost, noise):
    data, folder = SAVED[name], tmp_path_factory.getbasetemp()
    at %= len(data)
    try:
        pairs = load(folder, name, data[:at] + noise + data[at + lost :])
    except fwh.InputError as error:
        assert name in str(error)
        assert "\n" not in str(error)
    else:
        assert all(a.strip() and b.strip() and a != b for a, b in (pair.texts for pair in pairs))


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")),
        min_size=2,
        max_size=2,
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv(tmp_path_factory, cells, separator):
    row = ["1" + cells[0], "2" + cells[1]]
    pairs = load(tmp_path_factory.getbasetemp(), "any.csv", delimited([["a", "b"], row], separator))
    assert [list(pair.texts) for pair in pairs] == [row]


@given(st.integers(0, 1000))
def test_a_pair_its_copies_and_its_mirror_stay_together(seed):
    rows = [row[:2] for row in ROWS]
    rows += [row[::-1] for row in rows] + [[a.upper(), b + "!"] for a, b in rows]
    split, sides = split_pairs([pd.DataFrame(rows, columns=["a", "b"])], None, None, seed), {}
    for group, pair in split.axes["pairs"]:
        for text in pair.texts:
            sides.setdefault(text.lower(), set()).add(group in split.held_out)
    assert len(split.axes["pairs"]) == 60
    assert len(split.held_out) == 7
    assert all(len(side) == 1 for side in sides.values())


def test_swapping_sides_negates_a_direction_and_shuffling_rows_does_not(gpt2):
    def direction(rows, **options):
        frame = pd.DataFrame(
            [row[:2] + row[4:] for row in rows], columns=["a", "b", "case"][: len(rows[0]) - 2]
        )
        return fwh.Study(gpt2, fwh.read_pairs(frame, gpt2, **options), layer=3).encode()["pairs"]

    plain = direction(ROWS)
    assert_close(direction(random.Random(0).sample(ROWS, len(ROWS))).basis, plain.basis)
    assert_close(direction([[b, a, "", ""] for a, b, _, _ in ROWS]).basis, -plain.basis)
    mixed = [[*row, "one"] for row in ROWS] + [[b, a, "", "", "many"] for a, b, _, _ in ROWS]
    with pytest.raises(fwh.InputError, match="cancel exactly.*orient"):
        direction(mixed)
    assert_close(direction(mixed, orient="case=one").basis, plain.basis)


def test_a_text_longer_than_the_context_is_refused_not_cut(model):
    frame = pd.DataFrame([*(row[:2] for row in ROWS), ["dog " * 60 + "x", "y"]], columns=["a", "b"])
    with pytest.raises(fwh.InputError, match=r"row 21: the text has 62 tokens.* 48"):
        fwh.read_pairs(frame, model)


def test_the_grammar_inflects_correctly():
    nouns, verbs = dict(NOUNS), {verb.base: verb[1:] for verb in VERBS}
    assert [nouns[n] for n in ("child", "spy", "boy", "fox")] == [
        "children",
        "spies",
        "boys",
        "foxes",
    ]
    assert verbs["carry"] == ("carries", "carried", "carried")
    assert verbs["annoy"] == ("annoys", "annoyed", "annoyed")
    assert verbs["teach"] == ("teaches", "taught", "taught")
    frame = frames()[0]._replace(opening="The", subject=NOUNS[2], verb=VERBS[2], other="cat")
    assert frame.sentence(0, 0, 0, 0) == "The child sees the cat and also"
    assert frame.sentence(1, 1, 1, 0) == "The children did not see the cat and also"
    assert frame.sentence(1, 1, 1, 1) == "The children were not seen by the cat and also"


@pytest.mark.parametrize("seed", [0, 1])
def test_the_grammar_is_crossed_and_its_halves_share_no_noun_or_verb(hooked, seed):
    words = [set(), set()]
    for frame in frames(seed):
        words[frame.held_out] |= {*frame.subject, *frame.verb, frame.other}
    assert not words[0] & words[1]
    design = fwh.grammar(hooked, seed)
    assert len(design.tokens.unique(dim=0)) == 96 * 16
    assert len(design.tokens.gather(1, design.positions).unique()) == 1
    values = torch.cat([factor.values[:, 0] for factor in design.factors.values()], 1)
    for n, factor in enumerate(design.factors.values()):
        assert (values[factor.sets[:, 1]] - values[factor.sets[:, 0]] == torch.eye(4)[n]).all()


def test_bad_rows_can_be_skipped_and_are_listed_with_the_columns_not_used(hooked):
    rows = [
        [*row, " is", "x"] for row in [*ROWS, ["same", "same", " is", " are"], ["x", "", "", ""]]
    ]
    frame = pd.DataFrame(rows, columns=[*HEADER, "ans_a", "position"])
    with pytest.raises(
        fwh.InputError, match="row 21: the two sides are identical.*--skip-bad-rows"
    ):
        fwh.read_pairs(frame, hooked)
    design = fwh.read_pairs(frame, hooked, skip_bad_rows=True)
    assert len(design.tokens) == 2 * len(ROWS)
    assert re.match("Skipped 2 .*row 21: .*identical.*row 22: .*empty", design.notes[0])
    assert design.notes[1] == "Columns not used in the DataFrame: 'ans_a', 'position'."


def test_an_answer_without_its_space_is_refused():
    frame = pd.DataFrame([*ROWS, ["The ox", "The oxen", " is", "are"]], columns=HEADER)
    with pytest.raises(fwh.InputError, match="row 21: .*only one starts with a space"):
        load_pairs(frame)


def test_an_answer_is_tokenised_as_it_follows_its_text():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # As in sentencepiece, a text's first word gains a space, and so does no word after a newline.
    pieces = ["<unk>", "▁", "\n", "yes", "no", "▁yes", "▁no", "x", "xy", "xn", *"0123456789yesno"]
    core = Tokenizer(
        models.Unigram([(p, -1.0 + 0.9 * (p in ("xy", "xn"))) for p in dict.fromkeys(pieces)], 0)
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    rows = [[f"{n}1\n", f"{n}2\n", "yes", "no"] for n in range(9)]
    design = fwh.read_pairs(pd.DataFrame(rows, columns=HEADER), tokenizer)
    assert tokenizer.convert_ids_to_tokens(design.factors["pairs"].answers[0]) == ["yes", "no"]
    assert "rest of the last word" not in " ".join(design.notes)
    rows = [[f"{n}1", f"{n}2", "yes", "no"] for n in range(9)]
    notes = fwh.read_pairs(pd.DataFrame(rows, columns=HEADER), tokenizer).notes
    assert re.search(r"rest of the last word \(the DataFrame, row \d", notes[-1])


def test_a_name_is_one_axis_however_its_accents_were_typed():
    rows = [
        [name, *row[:2]] for name, row in zip(["caf\u00e9", "cafe\u0301"] * 10, ROWS, strict=True)
    ]
    assert list(split_pairs([pd.DataFrame(rows, columns=["axis", "a", "b"])]).axes) == ["caf\u00e9"]


def test_a_column_of_many_values_orients_by_a_list_of_them():
    cases = ["one_x", "many_x", "one_y", "many_y"] * 5
    rows = [
        [*(row[:2] if "one" in case else row[1::-1]), case]
        for row, case in zip(ROWS, cases, strict=True)
    ]
    frame = pd.DataFrame(rows, columns=["a", "b", "case"])
    with pytest.raises(fwh.InputError, match="many_x, many_y, one_x, one_y.*case=ONE,TWO"):
        load_pairs(frame, orient="case")
    pairs = load_pairs(frame, orient="case=one_x,one_y")
    assert [list(pair.texts) for pair in pairs] == [row[:2] for row in ROWS]


def test_one_sentence_a_row_is_told_what_a_pair_needs():
    with pytest.raises(fwh.InputError, match="Both sides of a pair must share a row"):
        load_pairs(pd.DataFrame({"id": [1], "sentence": ["It rained."]}))
