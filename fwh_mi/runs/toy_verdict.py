"""A toy's verdict: three questions, each answered by its worst factor or pair of factors."""

import numpy as np

from fwh_mi.results import Answers, Cells, ToyResults
from fwh_mi.scores.verdicts import LEAST_SHARE, MOST_CARRIED, MOST_COLLATERAL

AT_LEAST = 0.9  # Swap, and R² inside the subspace.
AT_MOST = 0.1  # Overlap between two subspaces, and leak from one factor into another's subspace.


def verdict(results: ToyResults) -> tuple[Answers, str]:
    encode, probe = (results["estimators"][name] for name in (results["encode"], "ols"))
    each, spill = encode["per_factor"].values(), MOST_COLLATERAL + results["collateral_floor"]
    overlap, leak = _largest(encode["matrices"]["overlap"]), _largest(results["leaks"])
    swap, r2 = min(row["swap"] for row in each), min(row["r2"] for row in each)
    answers = Answers(
        separate=overlap <= AT_MOST and leak <= AT_MOST and not encode["isolation"] > MOST_CARRIED,
        patching=swap >= AT_LEAST and not encode["collateral"] > spill,
        belief=r2 >= AT_LEAST,
    )
    yes = {name: "Yes" if answer else "No" for name, answer in answers.items()}
    alone = len(each) == 1
    title = "Factored" if all(answers.values()) else "Partly factored"
    title = "One factor" if alone else title if answers["separate"] else "Entangled"
    separate = (
        f"Are the subspaces separate? {yes['separate']}: two of them overlap by {overlap:.2f} at "
        f"most, one factor causes at most {leak:.1%} as much movement in another's subspace as "
        f"that one's own factor does, and no subspace swaps another factor by more than "
        f"{encode['isolation']:z.2f}. "
    )
    spilt = f", but with collateral {encode['collateral']:.2f}" * (encode["collateral"] > spill)
    if probe["swap"] < LEAST_SHARE * encode["swap"]:
        cost = f"but swaps only {probe['swap']:.2f}: it does not read where the model writes"
    elif probe["collateral"] > spill:
        cost = f"and swaps {probe['swap']:.2f}, but with collateral {probe['collateral']:.2f}"
    else:
        cost = f"and swaps {probe['swap']:.2f}"
    return answers, (
        f"{title}. {separate * (not alone)}"
        f"Does patching work? {yes['patching']}: the worst swap is {swap:.2f}{spilt}. "
        f"Does each subspace hold its belief? {yes['belief']}: the worst R² inside is {r2:.2f}. "
        f"The ols probe reads at R² {probe['r2']:.2f} {cost}."
    )


def _largest(matrix: Cells) -> float:
    return float(np.max(matrix, initial=0, where=~np.eye(len(matrix), dtype=bool)))
