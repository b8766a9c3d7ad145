"""Texts as tokens, and where in them to read, to edit and to score."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fwh_mi.data.chats import Template
from fwh_mi.data.design import TO_THE_END, Design, Factor, Reader, Tokenizer
from fwh_mi.data.tokens import shared_start
from fwh_mi.data.utterances import Edited, Read, Utterance
from fwh_mi.errors import InputError, require, require_memory

PLACES = {
    "last": "the last token",
    "span": "the span's last token",
    "difference": "the last token that differs",
    "mean": "the mean over",
}


class Text(NamedTuple):
    said: Utterance
    group: int
    held_out: bool
    source: str  # For messages, such as a file and row.
    read: Read = "last"


def encode(reader: Reader, texts: Sequence[str], bos: bool = True) -> list[list[int]]:
    """Token ids, after BOS if the model takes one. `model.to_tokens` would cut a long text."""
    assert reader.tokenizer is not None
    start, rows = [reader.tokenizer.bos_token_id] * (reader.bos and bos), []
    for part in map(list, batched(texts, 1024, strict=False)):  # The tokenizer's records are large.
        rows += reader.tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
    return [row if row[:1] == start else start + row for row in rows]


class Layout:
    """The tokens of some texts. A chat has those that its template gives it."""

    def __init__(self, reader: Reader, texts: Sequence[Text]) -> None:
        self.reader, self.texts = reader, texts
        self.template = Template(reader.tokenizer, reader.chat_options)
        self.strings, heads = list[str](), list[str]()
        for row, (said, *_) in enumerate(texts):
            with self.blaming(row):
                string, start = self.template.exchange(said) if said.prompt else (said.text, 0)
            self.strings.append(string)
            heads.append(string[:start])
        self.ids, self.bodies = encode(reader, self.strings, bos=False), list[int]()
        """The tokens, and where in them each text or response starts."""
        bos = [reader.tokenizer.bos_token_id] if reader.bos else []
        for row, head in enumerate(encode(reader, heads, bos=False)):
            if not texts[row].said.prompt and self.ids[row][:1] != bos:
                self.ids[row] = bos + self.ids[row]
            self.bodies.append(shared_start([head, self.ids[row]]) if head else len(bos))
            self.require_room(row, len(self.ids[row]))
        self.ends = [len(ids) - 1 for ids in self.ids]
        """Where behaviour is scored."""
        needed = len(texts) * 8 * (max(self.ends) + 20)
        require_memory(f"a design of {len(texts):,} texts", needed, "use fewer or shorter texts")

    @contextmanager
    def blaming(self, row: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.texts[row].source}: {error}") from None

    def require_room(self, row: int, length: int) -> None:
        most = self.reader.context
        with self.blaming(row):
            require(
                self.reader.bos < length <= most,
                f"the text has {length} tokens and the model takes 1 to {most}",
            )

    def following(self, asked: Sequence[tuple[int, str]]) -> list[list[int]]:
        """The tokens of each piece of text, as it is spelt after that row's."""
        joined = encode(self.reader, [self.strings[row] + more for row, more in asked], bos=False)
        found = []
        for (row, more), whole in zip(asked, joined, strict=True):
            ids = self.ids[row]
            head = next((h for h in (ids, ids[self.reader.bos :]) if whole[: len(h)] == h), None)
            if head is None:  # It merges with the last token, which the model has already read.
                head, whole = encode(self.reader, ["\n", "\n" + more], bos=False)
                head = head if whole[: len(head)] == head else []
            found.append(whole[len(head) :])
        return found

    def span(self, row: int) -> tuple[int, int]:
        """Its first and last token."""
        said, string = self.texts[row].said, self.strings[row]
        with self.blaming(row):
            require(said.span, "there is no span to read or edit; add a span column")
            start = self.template.span_start(said) if said.prompt else said.find_span()[1]
            stop = start + len(said.span)
            tokens = self.reader.tokenizer(
                string, add_special_tokens=False, return_offsets_mapping=True
            )
            extra = len(self.ids[row]) - len(tokens["input_ids"])
            require(
                "offset_mapping" in tokens and self.ids[row][extra:] == tokens["input_ids"],
                "this tokenizer cannot say which tokens the span covers",
            )
        covered = [n for n, (a, b) in enumerate(tokens["offset_mapping"]) if a < stop and b > start]
        return extra + covered[0], extra + covered[-1]

    def read(self, row: int, rivals: Sequence[int]) -> tuple[int, int]:
        """The first and last token read. `rivals` are the rows that this one is compared with."""
        text, last = self.texts[row], len(self.ids[row]) - 1
        if text.read == "mean":  # Without the first token, whose activation would be the mean.
            whole = self.bodies[row] if text.said.text else 0, last
            first, last = self.span(row) if text.said.span else whole
            return min(max(1, first), last), last
        if text.read == "span":
            last = self.span(row)[1]
        if text.read == "difference":
            with self.blaming(row):
                require(rivals, "no other row of its group differs from this one")
            last = max(0, last - shared_start([self.ids[n][::-1] for n in (row, *rivals)]))
        return last, last

    def design(
        self,
        factors: dict[str, Factor],
        notes: Sequence[str],
        reads: Sequence[tuple[int, int]],
        edit: Edited | None,
    ) -> Design:
        """By default the edit is where the text is read, or all over a prompt that is steered."""
        edited = []
        for row, (read, end) in enumerate(zip(reads, self.ends, strict=True)):
            prompted = end < len(self.ids[row]) - 1
            where = edit or ("all" if prompted else "read")
            with self.blaming(row):
                require(
                    not prompted or where in ("last", "all"),
                    "the choice of response is scored from the prompt, so edit is all or last",
                )
            places = {"read": read, "last": (end, end), "all": (min(1, end), TO_THE_END)}
            edited.append(places.get(where) or self.span(row))
        tokenizer, (starts, positions) = self.reader.tokenizer, torch.tensor(reads).T
        used = sorted({token for ids in self.ids for token in ids})
        chats = any(text.said.prompt for text in self.texts)
        return Design(
            tokens=pad_sequence([torch.tensor(ids) for ids in self.ids], batch_first=True),
            positions=positions[:, None],
            groups=torch.tensor([text.group for text in self.texts]),
            held_out=torch.tensor([text.held_out for text in self.texts]),
            factors=factors,
            bos=self.reader.bos,
            notes=(*notes, *self.template.notes()) if chats else tuple(notes),
            replies=torch.tensor(self.bodies) if chats else None,
            check=partial(_require_same_tokens, tokenizer, used),
            reader=self.reader,
            starts=None if torch.equal(starts, positions) else starts,
            ends=torch.tensor(self.ends),
            edited=torch.tensor(edited),
            place=" or ".join(dict.fromkeys(map(_place, self.texts))),
        )


def answer_table(options: Sequence[Sequence[Sequence[int]]]) -> Int[Tensor, "row option ..."]:
    """One token an answer if that is all they have; else their tokens, padded with -1."""
    flat = [torch.tensor(tokens, dtype=torch.long) for row in options for tokens in row]
    table = pad_sequence(flat, batch_first=True, padding_value=-1)
    return table.view(len(options), len(options[0]), -1).squeeze(2)


def _place(text: Text) -> str:
    over = (
        " the span"
        if text.said.span
        else " the response"
        if text.said.prompt and text.said.text
        else " the text"
    )
    return PLACES[text.read] + over * (text.read == "mean")


def _require_same_tokens(tokenizer: Tokenizer, used: list[int], reader: Reader) -> None:
    theirs = tokenizer if reader.tokenizer is None else reader.tokenizer
    known = [token for token in used if token < len(theirs)]  # The user may have added others.
    require(
        reader.world is None
        and used[-1] < reader.vocabulary
        and 2 * len(known) > len(used)
        and theirs.convert_ids_to_tokens(known) == tokenizer.convert_ids_to_tokens(known),
        "this design was made with another model's tokenizer; make it again for this model",
    )
