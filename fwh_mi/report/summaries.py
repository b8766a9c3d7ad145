"""The headline facts and tables of each study, for the terminal and the top of its page."""

from typing import Any

from fwh_mi.report.terminal import Grid, Summary, number

SCORES = {
    "r2": "R²",
    "overlap": "overlap",
    "overlap_with_encode": "vs encode",
    "e1": "E1",
    "e4_off_diagonal": "E4 off",
    "swap": "swap",
    "collateral": "collateral",
}


def estimator_grid(estimators: dict[str, Any], encode: str) -> Grid:
    rows = [
        [name + "*" * (name == encode), *(number(scores[key]) for key in SCORES)]
        for name, scores in estimators.items()
    ]
    return Grid(["* default encode", *SCORES.values()], rows)


def toy_summary(results: dict[str, Any]) -> Summary:
    training, world, untrained = results["training"], results["world"], results["untrained"]
    gap, worst = training["gap_closed"], min(training["gap_closed_per_factor"])
    factored, joint = results["predicted"]["factored"], results["predicted"]["joint"]
    facts = [
        f"Gap closed {gap:.1%} (worst factor {worst:.1%}) in {training['steps']:,} steps, "
        f"{training['seconds']:.0f} s.",
        f"Dims at 95%: {results['dims']['0.95']} (at 99%: {results['dims']['0.99']}). "
        f"Untrained: {untrained['dims']['0.95']}.",
        f"Predicted at 95%: factored {factored['0.95']} (of {results['own_dims']} in all), "
        f"joint {'≥' * joint['lower_bound']}{joint['0.95']}.",
        f"Probe R², worst factor: {min(results['r2'].values()):.3f} "
        f"(untrained {min(untrained['r2'].values()):.3f}).",
    ]
    if chance := results["chance"]:
        facts.append(
            f"Chance overlap: isotropic {chance['isotropic']['mean']:.3f}, "
            f"covariance-matched {chance['covariance_matched']['mean']:.3f}."
        )
    if (floor := results["collateral_floor"]) > 0.001:
        facts.append(f"The factors are coupled, so a perfect patch has collateral {floor:.3f}.")
    encode, count = results["encode"], len(world["factors"])
    control = untrained["estimators"][encode] | {"overlap_with_encode": None}
    estimators = results["estimators"] | {"untrained": control}
    warning = None
    if not training["converged"]:
        warning = (
            f"NOT CONVERGED: {gap:.1%} of the gap closed, {worst:.1%} for the worst factor. Such a "
            "model can fake a breakdown, so there is no verdict. Raise --steps."
        )
    title = (
        f"{count} factor{'s' * (count > 1)} ({world['kind']}), {results['settings']['head']} head, "
        f"at {results['site']}"
    )
    return Summary(title, facts, [estimator_grid(estimators, encode)], results["verdict"], warning)


def axes_summary(results: dict[str, Any]) -> Summary:
    names, encode = results["axes"], results["estimators"][results["encode"]]["per_factor"]
    ridge = results["estimators"]["ridge"]["per_factor"]
    rows = [
        [
            name,
            " → ".join(results["sides"][name]) if results["directed"][name] else "sign-free",
            *(number(results[key][name], 2) for key in ("ridge_r2", "reliability")),
            number(ridge[name]["cosines_with_encode"][0], 2),
            *(number(scores[name]["swap"], 2) for scores in (encode, ridge)),
        ]
        for name in names
    ]
    header = ["axis", "direction", "R²", "split-half", "probe cos", "swap", "probe swap"]
    grids = [Grid(header, rows)]
    if 1 < len(names) <= 6:
        cosines = zip(names, results["abs_cos"], strict=True)
        grids.append(
            Grid(["|cos|", *names], [[n, *(number(c, 2) for c in row)] for n, row in cosines])
        )
    title = f"{results['model']}, layer {results['layer']}: {results['site']}, last token"
    notes = [] if "post_style" in results else results["notes"][:4]
    return Summary(title, notes, grids, results["verdict"])
