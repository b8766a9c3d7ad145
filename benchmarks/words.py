"""GPT-2's grammar again, on model-written words that played no part in choosing its ending."""

import numpy as np

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.backends.registry import reader_of
from fwh_mi.data import lexicon
from fwh_mi.data.grammar import SIDES, crossed, frames

NOUNS = lexicon.nouns("""
    plumber dentist mayor waiter butcher tailor nephew niece husband daughter son partner colleague
    customer visitor stranger passenger patient surgeon professor pupil athlete runner swimmer
    boxer golfer referee drummer musician composer designer builder carpenter mechanic gardener
    shepherd merchant trader investor owner tenant landlord inspector detective sheriff general
    admiral emperor duke bishop monk nun prophet scholar historian chemist librarian secretary
    minister governor president voter citizen refugee prisoner suspect victim burglar bandit rebel
    warrior archer rider explorer ghost demon angel dragon monster alien puppy kitten pony donkey
    camel elephant squirrel turtle frog snake spider eagle owl duck shark foreman/foremen
""")
VERBS = lexicon.verbs("""
    advise assist alarm amaze amuse applaud appoint assure attract bless bother bribe calm capture
    cheat comfort command consult contact convince correct criticize cure deceive defeat delay
    describe disappoint discover dislike dismiss distract disturb doubt educate embrace employ
    entertain envy escort examine excuse expect fool harm heal honor imitate injure instruct
    introduce lecture mention mock need nominate obey observe offend oppose pardon persuade pinch
    please poke promote provoke pursue recognize recruit reject release remind replace resist scold
    select shock startle summon threaten tickle train wash wound rob/robbed/robbed
    slap/slapped/slapped trap/trapped/trapped spot/spotted/spotted beat/beat/beaten
    tell/told/told shoot/shot/shot sting/stung/stung overhear/overheard/overheard
    overtake/overtook/overtaken mislead/misled/misled
""")
ENDINGS = (" and also", " but", " and then", " and", ".")  # All that were tried, the chosen first.


def unseen() -> Rows:
    assert not {*NOUNS, *VERBS} & {*lexicon.NOUNS, *lexicon.VERBS}
    model = fwh.load_model("gpt2", "cpu")
    yield ["GPT-2, layer 9, new words", *SIDES]
    for ending in ENDINGS:
        chosen = [frame._replace(ending=ending) for frame in frames(0, NOUNS, VERBS)]
        study = fwh.Study(model, crossed(reader_of(model), chosen), layer=9)
        yield [f"ridge R², ending {ending!r}", *(f"{r2:.2f}" for r2 in study.r2().values())]
        if ending != ENDINGS[0]:
            continue
        audit = study.audit(study.decode()).frame
        for role, name in (("encode", "mean difference"), ("given", "ridge probe")):
            rows = audit.xs(role, level="subspace")
            yield [f"swap, {name}", *(f"{swap:.2f}" for swap in rows["swap"])]
            yield [f"audit, {name}", *rows["outcome"]]
        cosines = study.cosines().frame.abs() - np.eye(len(SIDES))
        yield ["largest cosine with another axis", *(f"{cos:.2f}" for cos in cosines.max())]
