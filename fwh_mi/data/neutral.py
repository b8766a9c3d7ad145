"""Text on which a steering vector should change nothing. The built-in passages are model-written."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from fwh_mi.data.tables import read_lines
from fwh_mi.errors import require

type Neutral = str | PathLike[str] | Sequence[str] | None
LEAST_TEXTS = 4

PASSAGES = """\
Water boils at a lower temperature in the mountains, because the air presses on it less. Rice therefore takes longer to cook there.
The number 14 bus leaves the station every twenty minutes and stops at the library, the hospital and the north gate of the park.
To change a bicycle tyre, first let out the air. Then lift one edge over the rim with a lever, and pull out the inner tube.
The committee met on Tuesday to review the budget. It agreed to repair the roof this year and to discuss the car park in the spring.
A prime number has exactly two divisors, one and itself. Every larger whole number can be written as a product of primes in one way.
Honeybees tell each other where flowers are by dancing. The angle of the dance gives the direction, and its length gives the distance.
She put the kettle on, opened the post and wrote a short list: eggs, stamps, two light bulbs and a birthday card for her brother.
The function takes a list of strings and returns a dictionary. Each key is a word, and each value is the number of times it occurs.
The canal was dug between 1792 and 1805 to carry coal to the coast. Traffic fell after the railway opened, and it closed in 1931.
Heat the oil in a wide pan and add the onions. When they are soft, stir in the tomatoes and let the sauce simmer for half an hour.
Tomorrow will start cloudy in the west, with light rain by noon. Winds will turn to the north, and the evening should be dry.
The tenant shall pay the rent on the first day of each month, and shall give two months of notice in writing before leaving.
"Which platform is it for the airport?" he asked. "Number six," said the guard, "but you will have to change at the next stop."
A violin has four strings, tuned in fifths. The player changes the pitch by pressing a string against the board with the left hand.
Shares in the company closed at 41 dollars on Friday. It will publish its results for the third quarter at the end of October.
The heart has four chambers. Blood from the body enters on the right side, passes through the lungs and leaves from the left.
Each team has eleven players, and a match lasts ninety minutes. If the scores are level in a cup game, extra time is played.
Granite forms when molten rock cools slowly underground. The slow cooling gives its crystals time to grow large enough to see.
Please find attached the notes from our call. I have marked the three dates that suit us, and will book a room once you reply.
The island lies about sixty miles off the mainland. A ferry crosses twice a day in summer, and three times a week in winter.
In most European languages the verb changes with the subject. English keeps only a trace of this, in the third person singular.
Plant the bulbs in autumn, about twice as deep as they are tall. They need little water until the first shoots appear in March.
The telescope collects light with a curved mirror. A second, smaller mirror sends the image to a camera at the side of the tube.
To reset the router, hold down the button on the back for ten seconds. The lights will go off, and then come on one at a time.
""".splitlines()


def neutral_texts(source: Neutral) -> list[str]:
    """The built-in passages, a list of texts, or a UTF-8 file with one text per line."""
    where = "neutral"
    if isinstance(source, str | PathLike):
        where, source = str(source), read_lines(Path(source))
    given = PASSAGES if source is None else list(source)
    require(all(isinstance(text, str) for text in given), "neutral must be a path, or texts")
    texts = list(dict.fromkeys(filter(None, map(str.strip, given))))
    require(
        len(texts) >= LEAST_TEXTS,
        f"{where} has {len(texts)} different text(s); give {LEAST_TEXTS} or more, one per line",
    )
    return texts
