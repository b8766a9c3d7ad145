"""One input as a user gives it: a text, perhaps with a chat prompt before it or a span in it."""

import json
import re
from typing import Literal, NamedTuple, get_args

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

    def find_span(self) -> tuple[str, int]:
        """The text or message that holds the span, and where in it the span starts.

        Whole words come before parts of words, and then the response before the prompt.
        """
        span = re.escape(self.span)
        for pattern in (rf"(?<!\w)(?={span}(?!\w))", f"(?={span})"):
            for parts in ([self.text], [content.strip() for _, content in self.prompt]):
                if found := [
                    (p, match.start()) for p in parts for match in re.finditer(pattern, p)
                ]:
                    require(
                        len(found) == 1,
                        f"the span {self.span!r} occurs {len(found)} times in the text; add the "
                        "words before it",
                    )
                    return found[0]
        raise InputError(f"the span {self.span!r} is not in the text")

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
