"""`python -m fwh_mi.sweep`. Heavy imports wait until the flags have been checked."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from fwh_mi import cli, storage
from fwh_mi.errors import printable, require_range
from fwh_mi.results import SweepResults
lazy from fwh_mi.report.sweep_page import write_sweep_report
lazy from fwh_mi.report.terminal import show
lazy from fwh_mi.runs.cells import Cell, run_cells
lazy from fwh_mi.runs.folder import sweep_folder
lazy from fwh_mi.runs.grids import points
lazy from fwh_mi.runs.rows import row
lazy from fwh_mi.runs.scoreboard import scoreboard

CELL_FAILED = 1


@dataclass(frozen=True)
class Flags:
    """Run a family of studies over seeds, and draw the result with its spread."""

    name: Positional[str]
    """factors, width, joint, init, dynamics, lstm, chain, noise, gpt2, all, or a TOML file."""
    out: Path = Path("runs/sweeps")
    """Holds the cells, which every sweep shares, and a report folder for each sweep."""
    seed: int = 0
    """The first seed."""
    seeds: int | None = None
    """How many seeds for each cell. By default 3, or 1 for costly cells."""
    dry_run: bool = False
    """List the cells, and run none."""
    scheduler: str | None = None
    """The address of a Dask scheduler. By default cells run here, one after another."""
    device: str = "auto"
    """cpu, cuda or mps. auto takes a CUDA GPU if there is one."""


def command(flags: Flags) -> int:

    if flags.seeds is not None:
        require_range("seeds", flags.seeds, 1, 1000)
    chosen = points(flags.name, flags.seed, flags.seeds)
    storage.require_writable(flags.out)

    def log(line: str) -> None:
        print(printable(line), flush=True)

    cells, name = [Cell.of(point) for point in chosen], Path(flags.name).stem
    if flags.dry_run:
        for cell in cells:
            log(f"{cell}  {'finished' if cell.path(flags.out).exists() else 'to run'}")
        return 0
    folder = flags.out / storage.file_stem(name)
    with storage.locked(flags.out), sweep_folder(folder) as work:
        outcomes = run_cells(cells, flags.out, flags.device, flags.scheduler, log)
        rows = [row(cell, outcomes[cell.key]) for cell in cells]
        results = SweepResults(rows=rows, varied=[key for key in chosen[0].values if key != "seed"])
        if flags.name == "all":
            results["scoreboard"] = scoreboard(rows)
        summary = write_sweep_report(work, name, results)
        storage.write_json(work / storage.RESULTS, "sweep", results)
    show(summary, folder / storage.REPORT)
    return 0 if all(isinstance(outcome, dict) for outcome in outcomes.values()) else CELL_FAILED


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run("sweep", Flags, command, argv)


if __name__ == "__main__":
    sys.exit(main())
