"""The built-in grammar: every frame in all 16 combinations of four axes."""

import random
from itertools import product
from typing import NamedTuple

from fwh_mi.data.design import Design, Reader
from fwh_mi.data.layout import Text
from fwh_mi.data.lexicon import ADJECTIVES, DETERMINERS, NOUNS, VERBS, Noun, Verb
from fwh_mi.data.texts import Axis, text_design
from fwh_mi.data.utterances import Utterance

SIDES = {
    "number": ("singular", "plural"),
    "tense": ("present", "past"),
    "negation": ("affirmative", "negated"),
    "voice": ("active", "passive"),
}
BE = (("is", "was"), ("are", "were"))  # [plural][past]
DO = (("does", "did"), ("do", "did"))


class Frame(NamedTuple):
    opening: str
    subject: Noun
    verb: Verb
    other: str
    held_out: bool
    ending: str = " and also"

    def sentence(self, plural: int, past: int, negated: int, passive: int) -> str:
        """Both voices keep one subject and one last noun, and the ending invites a second verb."""
        verb = self.verb
        if passive:
            phrase = f"{BE[plural][past]}{' not' * negated} {verb.participle} by"
        elif negated:
            phrase = f"{DO[plural][past]} not {verb.base}"
        else:
            phrase = verb.past if past else verb.base if plural else verb.third_person
        return f"{self.opening} {self.subject[plural]} {phrase} the {self.other}{self.ending}"


def frames(seed: int = 0, nouns: list[Noun] = NOUNS, verbs: list[Verb] = VERBS) -> list[Frame]:
    """One for each verb. A third are held out, and share no noun or verb with the rest."""
    stream = random.Random(seed)
    nouns, verbs = stream.sample(nouns, len(verbs)), stream.sample(verbs, len(verbs))
    return [
        Frame(
            opening=" ".join(words[n % len(words)] for words in (DETERMINERS, ADJECTIVES)).strip(),
            subject=nouns[n],
            verb=verb,
            other=nouns[n - 3][n % 2],  # Three back is on the same side of the split.
            held_out=n % 3 == 2,
        )
        for n, verb in enumerate(verbs)
    ]


def crossed(reader: Reader, frames: list[Frame]) -> Design:
    """Number, tense, negation and voice, fully crossed and read at a shared last token."""
    cells = list(product((0, 1), repeat=len(SIDES)))
    texts: list[Text] = []
    axes = {
        name: Axis([], sides, [] if name in ("number", "tense") else None)
        for name, sides in SIDES.items()
    }
    for group, frame in enumerate(frames):
        first = len(texts)
        texts += [
            Text(Utterance(frame.sentence(*cell)), group, frame.held_out, "grammar")
            for cell in cells
        ]
        for (n, axis), a in product(enumerate(axes.values()), cells):
            if not a[n]:
                b = (*a[:n], 1, *a[n + 1 :])
                axis.pairs.append((first + cells.index(a), first + cells.index(b)))
                if axis.answers is not None:
                    axis.answers.append((f" {BE[a[0]][a[1]]}", f" {BE[b[0]][b[1]]}"))
    return text_design(reader, texts, axes)


def post_style(reader: Reader, frames: list[Frame]) -> Design:
    """The same words in the post's style, where a pair changes more than its axis."""
    texts: list[Text] = []
    axes = {name: Axis([], sides) for name, sides in SIDES.items()}
    for group, (_, (one, many), verb, other, held_out, _) in enumerate(frames):
        pronoun, was = ("She", "He")[group % 2], BE[group % 2][1]
        pairs = (
            (f"The {one} {verb.third_person}", f"The {many} {verb.base}"),
            (f"{pronoun} {verb.third_person}", f"{pronoun} {verb.past}"),
            (f"{pronoun} {verb.past}", f"{pronoun} didn't {verb.base}"),
            (
                f"The {one} {verb.past} the {other}",
                f"The {other} {was} {verb.participle} by the {one}",
            ),
        )
        for axis, pair in zip(axes.values(), pairs, strict=True):
            axis.pairs.append((len(texts), len(texts) + 1))
            texts += [Text(Utterance(text), group, held_out, "grammar") for text in pair]
    return text_design(reader, texts, axes)
