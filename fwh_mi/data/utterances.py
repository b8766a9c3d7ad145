"""One input as a user gives it: a text, perhaps with a chat prompt before it or a span in it."""

import json
import re
from typing import Literal, NamedTuple, get_args

from fwh_mi.data.tables import NESTED
from fwh_mi.errors import InputError, require

Prompt = tuple[tuple[str, str], ...]  # Each message's role and content.
Read = Literal["last", "span", "difference", "mean"]
Edited = Literal["read", "last", "span", "all"]

_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")  # As in Anthropic's preference data.


class Utterance(NamedTuple):
    text: str
    prompt: Prompt = ()
    span: str = ""

    def key(self) -> str:
        """What makes two inputs the same for a split: in a chat, the prompt."""
        return "\n".join(content for _, content in self.prompt) or self.text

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
        locate(found.span, found.text if found.span in found.text else found.key())
    return found


def locate(span: str, text: str) -> tuple[int, int]:
    """The characters of the one place where `span` is. Whole words come before parts of words."""
    for pattern in (rf"(?<!\w)(?={re.escape(span)}(?!\w))", f"(?={re.escape(span)})"):
        if starts := [match.start() for match in re.finditer(pattern, text)]:
            require(
                len(starts) == 1,
                f"the span {span!r} occurs {len(starts)} times in the text; add the words before "
                "it",
            )
            return starts[0], starts[0] + len(span)
    raise InputError(f"the span {span!r} is not in the text")


def require_places(read: str | None, edit: str | None) -> None:
    for name, value, kind in (("read", read, Read), ("edit", edit, Edited)):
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
