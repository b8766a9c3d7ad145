"""`python -m fwh_mi.gpt2_axes`. Files and flags are checked before the model loads."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from fwh_mi import cli, storage
from fwh_mi.data.example_files import Examples, load_examples
from fwh_mi.data.neutral import neutral_texts
from fwh_mi.data.pairs import Split, pairs_design, split_pairs
from fwh_mi.data.tables import read_lines
from fwh_mi.data.utterances import Edited, Read
from fwh_mi.errors import InputError, require, require_range
from fwh_mi.results import AxesResults, Unlabelled
from fwh_mi.settings import METHOD
lazy from fwh_mi.backends.loading import count_layers, load_weights
lazy from fwh_mi.backends.products import laid_out
lazy from fwh_mi.backends.registry import reader_of
lazy from fwh_mi.data.examples import examples_design
lazy from fwh_mi.report.axes_page import write_axes_report, write_discovery_report
lazy from fwh_mi.report.summaries import axes_summary, discovery_summary
lazy from fwh_mi.report.terminal import show, working
lazy from fwh_mi.runs import folder
lazy from fwh_mi.runs.axes_study import study_axes, study_unlabelled
lazy from fwh_mi.runs.folder import run_folder

# The flags, besides the files, that decide what a run holds.
EXTRAS = ("patching", "sign_free", "trace", "discover")
DECISIVE = (
    "model",
    "revision",
    "dtype",
    "layer",
    "read",
    "edit",
    "chat_options",
    *EXTRAS,
    "gguf",
    "seed",
)


@dataclass(frozen=True)
class Flags:
    """Find grammar axes, or the factors of your own data, in a language model, and test them."""

    layer: str = "auto"
    """N reads blocks.N.hook_resid_post. auto is three quarters of the depth, so 9 in GPT-2, or a
    quarter for spans. all adds every other layer, and recommends a setting to steer at."""
    model: str = "gpt2"
    """A TransformerLens name, a Hugging Face id or a local folder."""
    revision: str | None = None
    """A branch, tag or commit of the model on the hub."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of the model. Half precision needs half the memory, and blurs small effects."""
    pairs: list[Path] = field(default_factory=list)
    """A CSV, TSV, JSON, JSON Lines or xlsx file of pairs, in place of the built-in grammar."""
    examples: list[Path] = field(default_factory=list)
    """A file of the same kinds with one labelled text per row, in place of the built-in grammar."""
    factors: str = ""
    """The label columns of --examples, as in truth,topic; day:category for numbered classes."""
    read: Read | None = None
    """Where to read each text. By default its span, the mean over a chat response, or else its last
    token."""
    edit: Edited | None = None
    """Where interventions act. By default where the text is read, or all over a chat prompt."""
    columns: str = ""
    """Your own column names, as in a=before,b=after,group=item."""
    orient: str | None = None
    """A column that describes side a, as in case, case=singular or case=one,two. Pairs are turned
    so that all agree."""
    chat_options: str = "{}"
    """Options for the model's chat template, as JSON, such as '{"enable_thinking": false}'."""
    skip_bad_rows: bool = False
    """Leave out the rows that would be refused, and list them in the report."""
    sign_free: bool = False
    """Also fit each axis's main line of difference, which ignores the labels."""
    patching: bool = False
    """Also fit each axis by activation patching, which takes longer."""
    trace: bool = False
    """Also map each axis over every layer and word."""
    discover: bool = False
    """Also look for independent factors in the same texts, with their labels withheld."""
    texts: Path | None = None
    """With --discover, a file of unlabelled texts, one per line, in place of the grammar."""
    neutral: Path | None = None
    """With --layer all, a file of texts, one per line, on which to measure steering's damage."""
    gguf: bool = False
    """With --layer all, also write each recommended vector as a llama.cpp control vector."""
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
        flags.layer == "all" or not (flags.neutral or flags.gguf),
        "--neutral and --gguf need --layer all",
    )
    require(not flags.gguf or find_spec("gguf"), "--gguf needs this package's gguf extra")
    _chat_options(flags)
    data, neutral, texts = _data(flags), neutral_texts(flags.neutral), _texts(flags)
    config = METHOD | {
        "study": {key: getattr(flags, key) for key in DECISIVE},
        "pairs": data and data.fingerprint(),
        "texts": texts and storage.fingerprint(texts),
        "neutral": storage.fingerprint(neutral),
        "files": storage.stamp(flags.model),
    }
    out = flags.out or Path("runs", f"axes-{storage.fingerprint(config)[:6]}")
    storage.require_writable(out)

    require_range("layer", layer or 0, 0, count_layers(flags.model, flags.revision) - 1)
    with run_folder(out, config, flags.overwrite) as work, working(f"Studying {flags.model}"):
        if not work.finished:
            results = _study(flags, layer, texts or data, neutral, work.reports)
            storage.write_json(work.reports / storage.RESULTS, "results", results)
    summary = discovery_summary if texts else axes_summary
    show(summary(storage.read_json(out / storage.RESULTS, "results")), out / storage.REPORT)
    return 0


def _study(
    flags: Flags,
    layer: int | None,
    data: Split | Examples | list[str] | None,
    neutral: list[str],
    reports: Path,
) -> AxesResults | Unlabelled:
    """Writes everything but the results themselves."""

    model = laid_out(load_weights(flags.model, flags.device, flags.dtype, flags.revision))
    if isinstance(data, list):
        unlabelled, found = study_unlabelled(model, data, layer, flags.seed)
        folder.save_subspaces(reports / "subspaces" / "discovered", found)
        write_discovery_report(reports, unlabelled)
        return unlabelled
    design, reader = None, reader_of(model)._replace(chat_options=_chat_options(flags))
    if isinstance(data, Split):
        design = pairs_design(data, reader, flags.read, flags.edit)
    elif data:
        design = examples_design(data, reader, flags.read, flags.edit)
    extras = [name for name in EXTRAS if getattr(flags, name)]
    results, subspaces = study_axes(
        model, design, layer, flags.layer == "all", extras, flags.seed, neutral
    )
    for name, found in subspaces.items():
        folder.save_subspaces(reports / "subspaces" / name, found)
    endings = ["safetensors", "gguf"][: 1 + flags.gguf]
    folder.save_steering(reports / "steering", results["tuning"], subspaces, endings)
    write_axes_report(reports, results)
    return results


def _chat_options(flags: Flags) -> dict[str, object]:
    with suppress(json.JSONDecodeError):
        if isinstance(options := json.loads(flags.chat_options), dict):
            return options
    raise InputError('--chat-options takes a JSON object, such as {"enable_thinking": false}')


def _texts(flags: Flags) -> list[str] | None:
    if flags.texts is None:
        return None
    others = flags.pairs, flags.examples, flags.patching, flags.sign_free, flags.trace
    require(
        flags.discover and not any(others) and flags.layer != "all",
        "--texts have no labels, so they go with --discover and one layer, and with nothing else",
    )
    texts = read_lines(flags.texts)
    require(texts, f"{flags.texts} is empty")
    return texts


def _data(flags: Flags) -> Split | Examples | None:
    """The user's files, checked row by row."""
    require(not (flags.pairs and flags.examples), "give --pairs or --examples, not both")
    require(bool(flags.examples) == bool(flags.factors), "--examples and --factors go together")
    require(flags.pairs or not flags.orient, "--orient needs --pairs")
    if flags.pairs:
        return split_pairs(
            flags.pairs, flags.columns, flags.orient, flags.seed, flags.skip_bad_rows
        )
    if flags.examples:
        return load_examples(
            flags.examples, flags.factors, flags.columns, flags.seed, flags.skip_bad_rows
        )
    require(
        not (flags.columns or flags.skip_bad_rows or flags.read or flags.edit),
        "--columns, --skip-bad-rows, --read and --edit need --pairs or --examples",
    )
    return None


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run("gpt2_axes", Flags, command, argv)


if __name__ == "__main__":
    sys.exit(main())
