"""One input as a user gives it: a text, perhaps with a chat prompt before it or a span in it."""

import json
import re
from typing import Literal, NamedTuple, get_args

import regex

from fwh_mi.data.tables import NESTED
from fwh_mi.errors import InputError, require

type Prompt = tuple[tuple[str, str], ...]  # Each message's role and content.
type Read = Literal["last", "span", "difference", "mean"]
type Edited = Literal["read", "last", "span", "all"]

_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")  # As in Anthropic's preference data.


class Utterance(NamedTuple):
    text: str
    prompt: Prompt = ()
    span: str = ""

    @property
    def asked(self) -> str:
        return "\n".join(content for _, content in self.prompt)

    def find_span(self) -> tuple[int, int]:
        """The message that holds the span, or -1 for the text, and where in it the span starts.

        Whole words come before parts of words, and then the response before the prompt.
        """
        span = regex.escape(self.span)
        messages = dict(enumerate(content for _, content in self.prompt))
        # Unlike `re`, `regex` counts a combining mark as part of its word.
        for pattern in (rf"(?<!\w)(?={span}(?!\w))", rf"(?={span}(?!\p{{M}}))"):
            for parts in ({-1: self.text}, messages):
                found = [
                    (turn, match.start())
                    for turn, part in parts.items()
                    for match in regex.finditer(pattern, part)
                ]
                require(
                    len(found) <= 1,
                    f"the span {self.span!r} occurs {len(found)} times in the text; add the words "
                    "before it",
                )
                if found:
                    return found[0]
        raise InputError(f"the span {self.span!r} is not in the text")

    def runs_into(self, answer: str) -> bool:
        """Whether the answer lacks the space that would usually follow this text."""
        return bool(regex.search(r"[\w.,;:!?)]\Z", self.text) and regex.match(r"\w", answer))

    def default_read(self) -> Read:
        return "span" if self.span else "mean" if self.prompt and self.text else "last"


def utterance(cell: str, prompt: str = "", span: str = "", transcript: bool = False) -> Utterance:
    """From a row's cells. `cell` is a text, a list of messages or, if allowed, a transcript."""
    turns = _messages(cell) if cell.startswith(NESTED) else _transcript(cell) if transcript else ()
    asked = _messages(prompt) if prompt.startswith(NESTED) else (("user", prompt),) * bool(prompt)
    if turns:
        answered = turns[-1][0] == "assistant"
        asked, cell = turns[: len(turns) - answered] or asked, turns[-1][1] if answered else ""
        require(asked, "the messages hold a response and no prompt")
    found = Utterance(cell.strip() if asked else cell, asked, span.strip())
    if found.span:
        found.find_span()
    return found


def answer_one_prompt(a: Utterance, b: Utterance) -> bool:
    return bool(a.prompt and a.prompt == b.prompt and a.text and b.text)


def require_places(read: str | None, edit: str | None) -> None:
    for name, value, kind in (("read", read, Read.__value__), ("edit", edit, Edited.__value__)):
        require(value in (None, *get_args(kind)), f"{name} is one of {', '.join(get_args(kind))}")


def _messages(cell: str) -> Prompt:
    wrong = 'a cell is not text, nor a JSON list of messages with "role" and "content"'
    try:
        turns = tuple((m["role"], m["content"]) for m in json.loads(cell.removeprefix(NESTED)))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(wrong) from error
    require(turns and all(isinstance(part, str) for turn in turns for part in turn), wrong)
    return turns


def _transcript(cell: str) -> Prompt:
    before, *parts = _TURN.split(cell)
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    return () if before.strip() else tuple(zip(roles, map(str.strip, parts[1::2]), strict=True))
