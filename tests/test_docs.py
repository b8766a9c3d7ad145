import ast
import inspect
import json
import re
import shlex
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import fwh_mi as fwh
from fwh_mi import cli, sweep

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "hooks" / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture(scope="module")
def five_factors():
    """The default run at five factors, trained when first asked for."""
    train = fwh.train
    return cache(lambda: train(fwh.World.standard(5), device="cpu"))


@pytest.fixture
def execute(gpt2, five_factors, monkeypatch, tmp_path):
    """Runs cells as Jupyter would. Models that several pages load or train are made once."""
    train, standard = fwh.train, fwh.World.standard(5).spec()

    def shared(world, **options):
        return train(world, **options) if options or world.spec() != standard else five_factors()

    monkeypatch.setattr(fwh, "train", shared)
    monkeypatch.setattr(fwh, "load_model", {"gpt2": gpt2}.__getitem__)
    monkeypatch.chdir(tmp_path)

    def run(cells):
        names = {}
        for cell in cells:
            tree = ast.parse(cell)
            last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, "cell", "exec"), names)
            shown = last and eval(ast.unparse(last), names)
            getattr(shown, "_repr_html_", shown.__repr__)()
        return names

    return run


def notebook(name):
    cells = json.loads((ROOT / "hooks" / f"{name}.ipynb").read_text("utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def test_the_toy_notebook_shows_the_papers_five_factor_result(execute):
    names = execute(notebook("toy_from_beliefs_to_e4"))
    study, writes = names["study"], names["writes"]
    assert names["run"].training.converged
    assert 10 <= study.dims() <= 12
    assert min(study.r2().values()) > 0.95
    assert study.swap(writes).frame.to_numpy().diagonal().min() > 0.95


def test_the_probe_notebook_fails_the_probe_and_passes_its_repair(execute):
    rows = execute(notebook("is_my_probe_safe_to_steer_with"))["audit"].frame.loc["mess3_0"]
    assert rows["r2"]["given"] > 0.95
    assert list(rows["passed"]) == [False, True, True, False]


def test_the_steering_notebook_changes_tense_and_keeps_number(execute):
    names = execute(notebook("steering_gpt2_tense"))
    prompt = "The river is wide. The boats"
    assert names["complete"](prompt).startswith(f"{prompt} are")
    assert names["complete"](prompt, names["to_past"]).startswith(f"{prompt} were")


def test_the_truth_notebook_finds_a_direction_that_negation_reverses(execute):
    names = execute(notebook("a_truth_probe_audited"))
    assert names["plain"].evidence()["truth"].found
    assert not names["audit"].passed
    assert names["transfer"]["cosine"].item() < -0.5


def test_the_tracing_notebook_follows_number_to_the_last_word(execute):
    names = execute(notebook("tracing_subject_verb_number"))
    estimate = names["trace"]["estimate"]["number"]
    assert estimate["embed"].idxmax() == 0 < estimate[9].idxmax() == 3
    assert names["writers"]["share"].sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run_and_leave_no_hook(execute, page):
    model = execute(blocks(page, "python"))["model"]
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


def test_documented_commands_parse():
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"python -m fwh_mi\.(\w+)([^\n#&]*)", text)
    assert {name for name, _ in commands} == {"toy", "gpt2_axes", "sweep"}
    for name, flags in commands:
        module = import_module(f"fwh_mi.{name}")
        assert cli.run(name, module.Flags, lambda _: 0, shlex.split(flags)) == 0


def test_documented_files_are_read(tmp_path, capsys):
    for block in blocks(ROOT / "docs" / "commands.md", "toml"):
        (tmp_path / block.split()[1]).write_text(block)
    assert fwh.read_world(tmp_path / "world.toml").names == ["even_0", "sticky_1"]
    assert sweep.main([str(tmp_path / "grid.toml"), "--dry-run", "--out", str(tmp_path)]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 12


def test_links_lead_somewhere_and_every_public_name_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
    manual = (ROOT / "docs" / "api.md").read_text("utf-8") + PAGES[1].read_text("utf-8")
    methods = [name for name, _ in inspect.getmembers(fwh.Study, callable) if name[0] != "_"]
    assert {"encode", "readout", "swap"} <= set(methods)
    assert not [name for name in (*fwh.__all__, *fwh.hooks.__all__, *methods) if name not in manual]
