"""Model-written word lists. Irregular forms are spelt out after a slash; the rest follow rules."""

import re
from typing import NamedTuple

_NOUNS = """
    dog teacher child/children farmer doctor man/men lawyer nurse woman/women pilot soldier
    wolf/wolves student artist mouse/mice driver singer thief/thieves banker player wife/wives
    writer judge goose/geese officer baker person/people sailor dancer hero/heroes priest actor
    ox/oxen king queen calf/calves horse lion baby tiger monkey lady rabbit fox spy witch coach
    boss guard chef clerk poet uncle aunt cousin neighbor friend enemy tourist hunter painter
    miner senator manager worker author editor agent captain knight prince princess giant
    elf/elves policeman/policemen fisherman/fishermen gentleman/gentlemen businessman/businessmen
    girl boy mother father sister brother cat bird bear pig goat cow robot pirate wizard
    scientist engineer reporter
"""
_VERBS = """
    chase help see/saw/seen follow watch find/found/found call visit take/took/taken push
    teach/taught/taught love hate catch/caught/caught blame trust know/knew/known carry praise
    hear/heard/heard warn attack choose/chose/chosen greet protect feed/fed/fed admire ignore
    hold/held/held invite rescue forget/forgot/forgotten thank stop/stopped/stopped bite/bit/bitten
    hire question leave/left/left kick pull meet/met/met annoy surprise pay/paid/paid marry
    hug/hugged/hugged lead/led/led kiss frighten hide/hid/hidden support defend fight/fought/fought
    accuse arrest bring/brought/brought notice remember send/sent/sent respect fear keep/kept/kept
    serve guide lose/lost/lost copy challenge throw/threw/thrown betray punish drive/drove/driven
    reward interrupt draw/drew/drawn insult encourage wake/woke/woken confuse impress
    shake/shook/shaken approach avoid forgive/forgave/forgiven join lift
    understand/understood/understood touch grab/grabbed/grabbed seek/sought/sought inspire welcome
    strike/struck/struck save miss tease scare
"""
DETERMINERS = ("The", "Our", "The", "My", "The", "Her", "Their")
ADJECTIVES = ("", "old", "", "young", "", "quiet", "", "new", "", "tall", "angry")


class Noun(NamedTuple):
    singular: str
    plural: str


class Verb(NamedTuple):
    base: str
    third_person: str
    past: str
    participle: str


def _with_s(word: str) -> str:
    word = re.sub(r"(?<=[^aeiou])y$", "ie", word)
    return word + ("es" if re.search(r"(s|x|sh|ch)$", word) else "s")


def _with_ed(word: str) -> str:
    return re.sub(r"(?<=[^aeiou])y$", "i", word).removesuffix("e") + "ed"


def _noun(singular: str, plural: str = "") -> Noun:
    return Noun(singular, plural or _with_s(singular))


def _verb(base: str, past: str = "", participle: str = "") -> Verb:
    return Verb(base, _with_s(base), past or _with_ed(base), participle or _with_ed(base))


def nouns(text: str) -> list[Noun]:
    return [_noun(*entry.split("/")) for entry in text.split()]


def verbs(text: str) -> list[Verb]:
    return [_verb(*entry.split("/")) for entry in text.split()]


NOUNS, VERBS = nouns(_NOUNS), verbs(_VERBS)
