"""A chat as the model's own template renders it, and where each part lies in that."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from fwh_mi.data.design import Tokenizer
from fwh_mi.data.tokens import shared_start
from fwh_mi.data.utterances import Prompt, Utterance
from fwh_mi.errors import InputError, require

# Some templates write today's date, which would change the tokens from one day to the next.
DATE = datetime(2026, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "\ue000"  # A private-use character, which stands in for a piece that is to be found.


class Template(NamedTuple):
    tokenizer: Tokenizer
    options: Mapping[str, object]  # The template's own, such as enable_thinking.

    def prompt(self, prompt: Prompt) -> str:
        """As the model is prompted for generation. The template brings any BOS that it wants."""
        return self._render(prompt, generating=True)

    def exchange(self, said: Utterance) -> tuple[str, int]:
        """The chat up to the end of its response, and where in that the response starts."""
        if not said.text:
            prompt = self.prompt(said.prompt)
            return prompt, len(prompt)
        whole = self._render((*said.prompt, ("assistant", said.text)))
        before, found, after = self._render((*said.prompt, ("assistant", _MARK))).rpartition(_MARK)
        require(
            found and whole.endswith(after),
            "the model's chat template does not render this response as a turn of its own",
        )
        return whole.removesuffix(after), shared_start([before, whole])

    def span_start(self, said: Utterance) -> int:
        """Where in `exchange` the span starts. The template's own words may look the same."""
        turns = [*said.prompt, ("assistant", said.text)]
        turn, start = said.find_span()
        role, content = turns[turn]
        turns[turn] = role, content[:start] + _MARK + content[start:]
        marked = said._replace(prompt=tuple(turns[:-1]), text=turns[-1][1])
        place = self.exchange(marked)[0].find(_MARK)
        require(
            place >= 0 and self.exchange(said)[0].startswith(said.span, place),
            "the chat template rewrites the message that holds the span",
        )
        return place

    def notes(self) -> list[str]:
        """What a reader would need in order to render the same tokens."""
        notes = []
        if _TODAY.search(str(self.tokenizer.chat_template)):
            notes.append(f"The chat template was given the date {DATE:%Y-%m-%d}.")
        if self.options:
            notes.append(f"The chat template was given {dict(self.options)}.")
        return notes

    def _render(self, turns: Prompt, generating: bool = False) -> str:
        require(
            getattr(self.tokenizer, "chat_template", None),
            "this is a chat prompt, and the model has no chat template; use a chat model, or join "
            "the prompt and its response in one text",
        )
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            dated = _TODAY.sub(
                lambda call: repr(DATE.strftime(call[2])), self.tokenizer.get_chat_template()
            )
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=dated,
                tokenize=False,
                add_generation_prompt=generating,
                **self.options,
            )
        except Exception as error:  # A template may raise anything at roles that it does not allow.
            message = f"the model's chat template refuses these messages ({error})"
            raise InputError(message) from error
