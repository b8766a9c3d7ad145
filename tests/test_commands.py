import errno
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from test_pair_files import ROWS
from torch.testing import assert_close

import fwh_mi as fwh
from fwh_mi import gpt2_axes, storage, toy
from fwh_mi.report import shared
from fwh_mi.runs.folder import run_folder
from fwh_mi.runs.toy_verdict import verdict

SMALL = "--factors 1 --x 0.1 --a 0.8 --d-model 24 --n-layers 2 --context 4 --device cpu"
STORED = Path(__file__).parent / "data" / "format-1"


def run_toy(flags, out):
    return toy.main([*flags.split(), "--out", str(out)])


def results_of(folder):
    results = json.loads((folder / "results.json").read_text())
    results.get("training", {}).pop("seconds", None)
    return results


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        p: p.read_bytes()
        for p in files
        if not any(n[0] == "." for n in p.relative_to(folder).parts)
    }


def write_run(out, version):
    with run_folder(out, {"version": version}, overwrite=True) as work:
        for name in ("report.html", f"figures/{version}.png"):
            storage.write_bytes(work.reports / name, str(version).encode())
        storage.write_json(work.reports / "results.json", "results", {})


def error_of(capsys):
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1
    return lines[0]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert run_toy(SMALL, out) == 0
    return out


def test_a_run_leaves_its_results_report_model_and_subspaces(finished):
    results = results_of(finished)
    assert results["training"]["gap_closed"] >= 0.99
    assert results["estimators"][results["encode"]]["swap"] > 0.95
    assert results["verdict"] in (finished / "report.html").read_text()
    assert (finished / "figures" / "beliefs.pdf").stat().st_size > 1000
    run = fwh.load_run(finished, "cpu")
    again = fwh.Study(run.model, run.world.vary_one(length=4)).encode()["mess3_0"]
    assert_close(
        fwh.Subspace.load(finished / "subspaces" / "mess3_0.safetensors").basis, again.basis
    )


def test_the_verdict_follows_the_numbers(finished):
    results = results_of(finished)
    factor = results["estimators"][results["encode"]]["per_factor"]["mess3_0"]
    factor |= {"swap": 0.99, "r2": 0.4}
    results["estimators"][results["encode"]] |= {"collateral": 0, "isolation": 0}
    answers, words = verdict(results | {"leaks": [[1, 0], [0, 1]]})
    assert answers == {"separate": True, "patching": True, "belief": False}
    assert "No: the worst R² inside is 0.40" in words
    assert not verdict(results | {"leaks": [[1, 0.3], [0, 1]]})[0]["separate"]
    results["estimators"][results["encode"]]["isolation"] = 0.3
    assert not verdict(results | {"leaks": [[1, 0], [0, 1]]})[0]["separate"]


def test_no_steering_curve_leaves_its_axes(finished):
    results = results_of(finished)
    results["steering"]["ridge"]["curve"][-1]["effect"] = 50
    assert all(axes.get_ylim()[1] > 50 for axes in shared.steering(results).content.axes)


def test_a_finished_run_is_never_overwritten_unasked(finished, capsys):
    before = contents(finished)
    assert run_toy(SMALL, finished) == 0
    assert run_toy(SMALL + " --seed 1", finished) == 2
    assert "--overwrite" in error_of(capsys)
    assert contents(finished) == before


def test_a_lost_report_is_written_again_and_edited_settings_are_refused(finished, tmp_path, capsys):
    out = shutil.copytree(finished, tmp_path / "copy")
    (out / "report.html").unlink()
    assert run_toy(SMALL, out) == 0
    assert (out / "report.html").exists()
    config = json.loads((out / "config.json").read_text())
    config["analysis"]["rank"] = 1
    (out / "config.json").write_text(json.dumps(config))
    assert run_toy(f"{SMALL} --rank 1", out) == 2
    assert "config.json was changed after these results" in capsys.readouterr().err


def test_a_run_is_analysed_again_without_training(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("fwh_mi.toys.training.Trainer", None)
    assert run_toy(f"--run {finished} --site blocks.0.hook_resid_post --rank 3", tmp_path) == 0
    subspace = fwh.Subspace.load(tmp_path / "subspaces" / "mess3_0.safetensors")
    assert (subspace.site, subspace.rank) == ("blocks.0.hook_resid_post", 3)


def test_a_replacement_waits_out_a_full_disk_and_says_it_did_not_converge(
    finished, tmp_path, monkeypatch, capsys
):
    out = tmp_path / "run"
    flags = "--factors 2 --d-model 12 --n-layers 1 --context 3 --steps 3 --overwrite"
    shutil.copytree(finished, out)
    before, sync, written = contents(out), os.fsync, []

    def filling(descriptor):
        written.append(descriptor)
        if len(written) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", filling)
        assert run_toy(flags, out) == 2
    assert "No space left" in error_of(capsys)
    assert contents(out) == before

    assert run_toy(flags, out) == 3
    printed, page = capsys.readouterr().out, (out / "report.html").read_text()
    assert printed.startswith("NOT CONVERGED")
    assert "Verdict" not in printed
    assert page.index("NOT CONVERGED") < page.index("<h1>")
    assert results_of(out)["verdict"] is None
    assert (
        "NOT CONVERGED" in fwh.Subspace.load(out / "subspaces" / "bloch_1.safetensors").origin.model
    )
    assert fwh.load_run(out, "cpu").training.steps == 3


@pytest.mark.parametrize("moves", range(6))
def test_a_replacement_cut_off_while_moving_in_is_completed(tmp_path, monkeypatch, moves):
    write_run(tmp_path, 1)
    move, done = Path.replace, []

    def cut_off(source, target):
        if target.parent == tmp_path and len(done) == moves:
            raise KeyboardInterrupt
        done.extend([target] * (target.parent == tmp_path))
        return move(source, target)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "replace", cut_off)
        write_run(tmp_path, 2)
    with run_folder(tmp_path, {"version": 2}, overwrite=False) as work:
        assert work.finished
    assert {
        path.read_text() for path in (tmp_path / "report.html", tmp_path / "figures/2.png")
    } == {"2"}
    assert not (tmp_path / "figures/1.png").exists()


def test_overwrite_resumes_its_own_unfinished_run_and_spares_the_users_files(tmp_path):
    (tmp_path / ".mine.partial").touch()
    (tmp_path / ".lock").write_text("mine")
    with run_folder(tmp_path, {"version": 1}, overwrite=True) as work:
        (work.run / "checkpoint.safetensors").touch()
    with run_folder(tmp_path, {"version": 1}, overwrite=True) as work:
        assert (work.run / "checkpoint.safetensors").exists()
    assert (tmp_path / ".mine.partial").exists()
    assert (tmp_path / ".lock").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["figures/mine.png", "config.json", "model.safetensors", "report.html"]
)
def test_overwrite_refuses_a_folder_that_never_held_a_run(tmp_path, capsys, name):
    storage.write_bytes(tmp_path / name, b'{"mine": 1}')
    assert run_toy(SMALL + " --overwrite", tmp_path) == 2
    assert "holds no run" in error_of(capsys)
    assert contents(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


@pytest.mark.parametrize("ledger", [True, False], ids=["this format", "format 1"])
def test_overwrite_removes_only_what_the_command_wrote(finished, tmp_path, ledger):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    if not ledger:
        (tmp_path / ".fwh_mi.json").unlink()
    (tmp_path / "figures" / "mine.png").write_text("mine")
    shutil.copy(tmp_path / "subspaces/mess3_0.safetensors", tmp_path / "subspaces/mine.safetensors")
    write_run(tmp_path, 2)
    left = {path.relative_to(tmp_path).as_posix() for path in contents(tmp_path)}
    assert left - {"config.json", "report.html", "results.json", "figures/2.png"} == {
        "figures/mine.png",
        "subspaces/mine.safetensors",
    }


@pytest.mark.parametrize("name", ["figures/2.png", "report.html"])
def test_a_file_that_the_user_made_or_changed_stops_its_replacement(tmp_path, name):
    write_run(tmp_path, 1)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(fwh.InputError, match=f"{name} is not as fwh_mi wrote it"):
        write_run(tmp_path, 2)
    assert contents(tmp_path) == before
    (tmp_path / name).unlink()
    write_run(tmp_path, 2)
    assert (tmp_path / name).read_text() == "2"


def test_training_spares_a_users_file_that_has_a_checkpoints_name(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_text("mine")
    with pytest.raises(fwh.InputError, match="another checkpoint"):
        fwh.train(fwh.World.standard(1), out=tmp_path, steps=1)
    assert contents(tmp_path) == {tmp_path / "checkpoint.safetensors": b"mine"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_second_command_is_refused_and_a_killed_one_resumes(finished, tmp_path, capsys):
    script = (
        "import sys, time; from fwh_mi.toys import training as t; from fwh_mi import toy;"
        "t.SECONDS_BETWEEN_CHECKPOINTS = 0; save = t.Trainer.save;"
        "t.Trainer.save = lambda *a: (save(*a), time.sleep(60)); toy.main(sys.argv[1:])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, *SMALL.split(), "--out", tmp_path]
    ) as first:
        while first.poll() is None and not (tmp_path / "checkpoint.safetensors").exists():
            time.sleep(0.1)
        code = run_toy(SMALL, tmp_path)
        first.send_signal(signal.SIGKILL)
    assert code == 2
    assert "another command" in error_of(capsys)
    assert run_toy(SMALL, tmp_path) == 0
    assert results_of(tmp_path) == results_of(finished)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--factors 0", "factors is 0; give a value from 1 to 38"),
        ("--factors many", "--factors"),
        ("--factor 3", "--factor"),
        ("--head joint --factors 16", "76,527,504 tokens.*--head factored"),
        ("--a 1.5", "a is 1.5"),
        ("--x nan", "x is nan"),
        ("--noise 0.3", "no effect"),
        ("--world chain --head factored", "--head joint"),
        ("--d-model 4096 --n-layers 64 --batch 9000", "needs about .* GB"),
        ("--site blocks.4.hook_resid_post", "from 0 to 3"),
        ("--device abacus", "not available"),
        ("--world-file missing.toml", "cannot read missing.toml"),
    ],
)
def test_bad_flags_are_refused_in_one_line(flags, cause, tmp_path, capsys):
    assert run_toy(flags, tmp_path / "out") == 2
    assert re.search(cause, error_of(capsys))
    assert not contents(tmp_path)


def test_a_terminal_without_unicode_still_gets_the_verdict(finished, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert run_toy(SMALL, finished) == 0
    assert b"Verdict" in sys.stdout.buffer.getvalue()


def test_an_unwritable_folder_is_refused_before_torch_loads(tmp_path):
    (tmp_path / "file").touch()
    script = (
        "import sys; from fwh_mi import toy;"
        "print(toy.main(['--out', 'file/x']), 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["2", "False"]
    assert "cannot write to file/x" in done.stderr


def test_a_world_file_trains(tmp_path):
    even = "[[[0.5, 0], [0, 0]], [[0, 0.5], [1, 0]]]"
    (tmp_path / "w.toml").write_text(f'[[factors]]\nname = "../even"\noperators = {even}')
    assert (
        run_toy(
            f"--world-file {tmp_path}/w.toml --d-model 24 --n-layers 2 --context 4",
            tmp_path / "out",
        )
        == 0
    )
    assert results_of(tmp_path / "out")["r2"]["../even_0"] > 0.95


def test_names_stay_text_everywhere(small_folder, tmp_path, capsys, monkeypatch):
    names = ["../x", "<script>", "=1+1", "$a_b^$", "[/red]\x1b[2J"]
    rows = [
        [name, a + "." * n + " is", a + "." * n + " was"]
        for n, name in enumerate(names)
        for a, *_ in ROWS
    ]
    pd.DataFrame(rows, columns=["axis", "a", "b"]).to_csv(tmp_path / "p.csv")
    out = tmp_path / "out"
    flags = ["--model", small_folder, "--pairs", tmp_path / "p.csv", "--layer", "all", "--out", out]
    monkeypatch.setattr("fwh_mi.scores.tuning.NEUTRAL_TEXTS", 2)
    monkeypatch.setattr("fwh_mi.scores.tuning.AIMS", (0.9,))
    assert gpt2_axes.main(list(map(str, flags))) == 0
    printed, page = capsys.readouterr().out, (out / "report.html").read_text()
    assert "\x1b" not in printed
    assert "[/red]" in printed
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    saved = [fwh.Subspace.load(path) for path in (out / "subspaces").glob("*.safetensors")]
    assert {subspace.origin.factor for subspace in saved} == set(names)
    results = results_of(out)
    assert results["axes"] == names
    assert [depth["layer"] for depth in results["by_layer"]] == [0, 1, 2]
    assert results["by_layer"][2]["ridge_r2"] == pytest.approx(results["ridge_r2"], abs=1e-4)


def test_the_built_in_grammar_runs_beside_the_posts_style(small_folder, tmp_path):
    assert gpt2_axes.main(["--model", str(small_folder), "--out", str(tmp_path)]) == 0
    results = results_of(tmp_path)
    assert (
        results["axes"] == results["post_style"]["axes"] == ["number", "tense", "negation", "voice"]
    )
    assert "differs between the sides in 0%" in results["notes"][0]
    assert "differs between the sides in 100%" in results["post_style"]["notes"][2]


def test_files_are_checked_before_the_model_and_layers_before_its_weights(
    small_folder, tmp_path, capsys
):
    for flags, cause in (
        ("--model ./nowhere --pairs missing.csv", "cannot read missing.csv"),
        ("--model ./nowhere", "cannot load the model './nowhere'"),
        (f"--model {small_folder} --layer 3", "layer is 3; give a value from 0 to 2"),
    ):
        assert gpt2_axes.main([*flags.split(), "--out", str(tmp_path / "out")]) == 2
        assert cause in error_of(capsys)


def test_format_1_still_opens():
    run = fwh.load_run(STORED, "cpu")
    subspace = fwh.Subspace.load(STORED / "subspaces" / "mess3_0.safetensors")
    study = fwh.Study(run.model, run.world.vary_one(length=run.settings.context))
    stored = storage.read_json(STORED / "results.json", "results")
    assert study.r2() == pytest.approx(stored["r2"], abs=1e-3)
    assert fwh.overlap(subspace, study.encode()["mess3_0"]) > 0.999
    assert subspace.origin.estimator == stored["encode"]
    assert run.training.gap_closed == stored["training"]["gap_closed"]


@pytest.mark.filterwarnings("ignore::fwh_mi.toys.training.NotConvergedWarning")
def test_a_format_1_run_is_loaded_by_the_call_that_made_it(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    stored, before = fwh.load_run(tmp_path, "cpu"), contents(tmp_path)
    assert fwh.train(stored.world, stored.settings, out=tmp_path).training == stored.training
    assert contents(tmp_path) == before


def test_a_recurrent_toy_goes_through_the_same_study_and_report(tmp_path):
    assert run_toy(SMALL + " --arch lstm", tmp_path) == 0
    results, run = results_of(tmp_path), fwh.load_run(tmp_path, "cpu")
    assert any(isinstance(part, torch.nn.LSTM) for part in run.model.modules())
    assert min(results["r2"].values()) > 0.95
    assert results["estimators"]["patching"]["swap"] > 0.9
    assert "lstm" in (tmp_path / "report.html").read_text()


def test_no_direction_is_saved_without_evidence_unless_the_sign_free_one_is_asked_for(
    small_folder, tmp_path, capsys
):
    endings = [(" today", " again"), (" again", " today")] * 10
    rows = [
        ["noise", a + x, b + y]
        for (a, *_), (b, *_), (x, y) in zip(ROWS, ROWS[::-1], endings, strict=True)
    ]
    rows = [[n, f"{k} {a}", f"{k} {b}"] for k, (n, a, b) in enumerate(rows)]
    rows += [["real", a + " is here", a + " was here"] for a, *_ in ROWS]
    pd.DataFrame(rows, columns=["axis", "a", "b"]).to_csv(tmp_path / "p.csv", index=False)
    flags = f"--model {small_folder} --pairs {tmp_path}/p.csv --layer 0 --out {tmp_path}/out"
    assert gpt2_axes.main([*flags.split(), "--sign-free"]) == 0
    saved = {
        p.relative_to(tmp_path / "out/subspaces").as_posix()
        for p in tmp_path.rglob("*.safetensors")
    }
    assert saved == {
        "real.safetensors",
        "sign_free/noise.safetensors",
        "sign_free/real.safetensors",
    }
    verdict = results_of(tmp_path / "out")["verdict"]
    assert re.search("No evidence of noise.*whether the token read is ' (today|again)'", verdict)
    assert "no evidence" in capsys.readouterr().out


def test_cut_foreign_and_newer_files_are_named(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    model, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    model.write_bytes(model.read_bytes()[:-9])
    with pytest.raises(fwh.InputError, match="model.safetensors is damaged"):
        fwh.load_run(tmp_path)
    save_file({"basis": torch.ones(3, 1)}, model)
    with pytest.raises(fwh.InputError, match="not a subspace file"):
        fwh.Subspace.load(model)
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 4'))
    with pytest.raises(fwh.InputError, match="format 4.*upgrade"):
        fwh.load_run(tmp_path)
