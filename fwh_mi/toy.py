"""`python -m fwh_mi.toy`. Heavy imports wait until the flags have been checked."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fwh_mi import cli, storage
from fwh_mi.errors import require
from fwh_mi.settings import METHOD, Analysis, Training, WorldSettings
lazy from fwh_mi.report.summaries import toy_summary
lazy from fwh_mi.report.terminal import show
lazy from fwh_mi.report.toy_page import write_toy_report
lazy from fwh_mi.runs import folder
lazy from fwh_mi.runs.toy_study import study_toy
lazy from fwh_mi.toys.run import describe, load_run
lazy from fwh_mi.toys.training import NotConvergedWarning, train
lazy from fwh_mi.worlds.specs import make_world


@dataclass(frozen=True)
class Flags:
    """Train a model on a factored world, find where it writes each factor, and test that."""

    process: WorldSettings = field(default_factory=WorldSettings)
    training: Training = field(default_factory=Training)
    analysis: Analysis = field(default_factory=Analysis)
    run: Path | None = None
    """Analyse this finished run again, without training."""
    out: Path | None = None
    """The run folder. By default a folder under runs/ that is named after the settings."""
    overwrite: bool = False
    """Replace the run in --out, once the new one is whole."""
    device: str = "auto"
    """cpu, cuda or mps. auto takes a CUDA GPU if there is one."""


def command(flags: Flags) -> int:
    if flags.run:
        untouched = (flags.process, flags.training) == (WorldSettings(), Training())
        require(untouched, "--run takes its world and model from that run; drop their flags")
    else:
        flags.analysis.check(flags.training)
        if flags.process.world_file is None:
            flags.training.head_for(flags.process.alphabets(), flags.process.world == "independent")
    if flags.out:
        storage.require_writable(flags.out)

    run = load_run(flags.run, flags.device) if flags.run else None
    world, settings = (
        (run.world, run.settings) if run else (make_world(flags.process), flags.training)
    )
    flags.analysis.check(settings)
    config = METHOD | describe(world, settings) | {"analysis": vars(flags.analysis)}
    name = f"toy-{len(world.factors)}-{storage.fingerprint(config)[:6]}"
    out = flags.out or (flags.run or Path("runs")) / name
    with folder.run_folder(out, config, flags.overwrite) as work:
        if not work.finished:
            if run:
                run.save(work.run)
            with warnings.catch_warnings(action="ignore", category=NotConvergedWarning):
                run = run or train(world, settings, out=work.run, device=flags.device)
            results, subspaces, beliefs = study_toy(run, flags.analysis)
            folder.save_subspaces(work.reports / "subspaces", subspaces)
            write_toy_report(work.reports, results, beliefs)
            storage.write_json(work.reports / storage.RESULTS, "results", results)
    results = storage.read_json(out / storage.RESULTS, "results")
    show(toy_summary(results), out / storage.REPORT)
    return 0 if results["training"]["converged"] else cli.NOT_CONVERGED


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run("toy", Flags, command, argv)


if __name__ == "__main__":
    sys.exit(main())
