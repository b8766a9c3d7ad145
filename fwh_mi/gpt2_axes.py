"""`python -m fwh_mi.gpt2_axes`. Files and flags are checked before the model loads."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fwh_mi import cli, storage
from fwh_mi.data.pairs import pairs_design, split_pairs
from fwh_mi.errors import require, require_range
from fwh_mi.settings import METHOD


@dataclass(frozen=True)
class Flags:
    """Find grammar axes, or your own pairs' axes, in a language model, and test them."""

    layer: str = "auto"
    """N reads blocks.N.hook_resid_post. auto is three quarters of the depth, so 9 in GPT-2. all
    adds every other layer to that."""
    model: str = "gpt2"
    """A TransformerLens name, a Hugging Face id or a local folder."""
    revision: str | None = None
    """A branch, tag or commit of the model on the hub."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of the model. Half precision needs half the memory, and blurs small effects."""
    pairs: list[Path] = field(default_factory=list)
    """A CSV, TSV, JSON, JSON Lines or xlsx file of pairs, in place of the built-in grammar."""
    columns: str = ""
    """Your own column names, as in a=before,b=after,group=item."""
    orient: str | None = None
    """A column that describes side a, as in case, case=singular or case=one,two. Pairs are turned
    so that all agree."""
    skip_bad_rows: bool = False
    """Leave out the rows that would be refused, and list them in the report."""
    sign_free: bool = False
    """Also fit each axis's main line of difference, which ignores the labels."""
    patching: bool = False
    """Also fit each axis by activation patching, which takes longer."""
    out: Path | None = None
    """The run folder. By default a folder under runs/ that is named after the settings."""
    overwrite: bool = False
    """Replace the run in --out, once the new one is whole."""
    seed: int = 0
    """Seeds the frames, the split and the resampling."""
    device: str = "auto"
    """cpu, cuda or mps. auto takes a CUDA GPU if there is one."""


def command(flags: Flags) -> int:
    layer = int(flags.layer) if flags.layer.isdecimal() else None
    known = layer is not None or flags.layer in ("auto", "all")
    require(known, f"layer is {flags.layer}; give a number from 0, or all")
    require_range("seed", flags.seed, 0, 2**31)
    require(
        flags.pairs or not (flags.columns or flags.orient or flags.skip_bad_rows),
        "--columns, --orient and --skip-bad-rows need --pairs",
    )
    split = (
        split_pairs(flags.pairs, flags.columns, flags.orient, flags.seed, flags.skip_bad_rows)
        if flags.pairs
        else None
    )
    settings = {
        key: getattr(flags, key)
        for key in ("model", "revision", "dtype", "layer", "patching", "sign_free", "seed")
    }
    config = METHOD | {
        "study": settings,
        "pairs": split and split.fingerprint(),
        "files": storage.stamp(flags.model),
    }
    out = flags.out or Path("runs", f"axes-{storage.fingerprint(config)[:6]}")
    storage.require_writable(out)

    from fwh_mi.backends.loading import count_layers, load_model
    from fwh_mi.backends.registry import reader_of
    from fwh_mi.report.axes_page import write_axes_report
    from fwh_mi.report.summaries import axes_summary
    from fwh_mi.report.terminal import show, working
    from fwh_mi.runs import folder
    from fwh_mi.runs.axes_study import study_axes

    require_range("layer", layer or 0, 0, count_layers(flags.model, flags.revision) - 1)
    with (
        folder.run_folder(out, config, flags.overwrite) as work,
        working(f"Studying {flags.model}"),
    ):
        if not work.finished:
            model = load_model(
                flags.model, flags.device, dtype=flags.dtype, revision=flags.revision
            )
            design = pairs_design(split, reader_of(model)) if split else None
            extras = [name for name in ("patching", "sign_free") if getattr(flags, name)]
            results, subspaces = study_axes(
                model, design, layer, flags.layer == "all", extras, flags.seed
            )
            for name, found in subspaces.items():
                folder.save_subspaces(work.reports / "subspaces" / name, found)
            write_axes_report(work.reports, results)
            storage.write_json(work.reports / storage.RESULTS, "results", results)
    show(axes_summary(storage.read_json(out / storage.RESULTS, "results")), out / storage.REPORT)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run("gpt2_axes", Flags, command, argv)


if __name__ == "__main__":
    sys.exit(main())
