import inspect
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from fwh_mi import sweep
from fwh_mi.runs import cells
from fwh_mi.runs.grids import points
from fwh_mi.runs.scoreboard import scoreboard

PUBLISHED = Path(__file__).parents[1] / "docs" / "results" / "results.json"
GRID = """
seeds = 2
[settings]
factors = 2
n_layers = 1
context = 3
steps = 20
[grid]
d_model = [8, 12]
"""


def run(folder, *flags, grid=GRID, name="mine"):
    (folder / f"{name}.toml").write_text(grid)
    return sweep.main(
        [str(folder / f"{name}.toml"), "--out", str(folder), "--device", "cpu", *flags]
    )


def rows_of(folder, name="mine"):
    return json.loads((folder / name / "results.json").read_text())["rows"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert run(folder) == 0
    return folder


def test_unconverged_cells_are_shown_and_no_cell_is_computed_twice(whole, monkeypatch, capsys):
    assert [row["status"] for row in rows_of(whole)] == ["NOT CONVERGED"] * 4
    monkeypatch.setattr(cells, "compute", None)
    other = GRID.replace("[8, 12]", "[12]\nhead = ['auto', 'joint']")
    assert run(whole, grid=other, name="other") == 0
    assert rows_of(whole, "other")[0]["gap"] == rows_of(whole)[2]["gap"]
    capsys.readouterr()
    assert run(whole, "--dry-run", "--seeds", "3") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith("finished") for line in lines] == [True, True, False] * 2


def test_a_sweep_goes_on_after_a_failure_and_an_interruption(whole, tmp_path, monkeypatch):
    compute = cells.compute
    script = [None, KeyboardInterrupt, RuntimeError("out of luck"), None, None]

    def unreliable(*arguments):
        if fault := script.pop(0):
            raise fault
        return compute(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(cells, "compute", unreliable)
        assert run(tmp_path) == 130
        assert run(tmp_path) == 1
    assert ["out of luck" in row["status"] for row in rows_of(tmp_path)] == [
        False,
        True,
        False,
        False,
    ]
    assert run(tmp_path) == 0
    assert rows_of(tmp_path) == rows_of(whole)


def test_dask_gives_the_same_results_though_a_worker_is_killed(whole, tmp_path):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            for _ in range(1200):
                if busy := [worker for worker, tasks in client.processing().items() if tasks]:
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    return killed.append(busy[0])
                time.sleep(0.05)
            return None

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        assert run(tmp_path, "--scheduler", cluster.scheduler_address) == 0
        killer.join()
    assert len(killed) == 1
    assert not list((tmp_path / "cells").rglob("*.safetensors"))  # The workers wrote nothing here.
    for remote, local in zip(rows_of(tmp_path), rows_of(whole), strict=True):
        assert remote["cell"] == local["cell"]
        assert remote["gap"] == pytest.approx(local["gap"], abs=0.02)  # Thread counts differ.


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("[grid]\nwidth = [8]", "no setting 'width'"),
        ("[grid]\nfactors = 3", "grid.factors"),
        ("[grid]\nfactors = [0]", "factors is 0"),
        ("[grid]\nfactors = []", "1 to 10,000 cells"),
        ("[grid]\nn_layers = [true]", "n_layers cannot be true"),
        ("[settings]\nworld = 'noise'\nnoise = true", "noise cannot be true"),
        ("seeds = true\n[grid]\nfactors = [2]", "seeds"),
        ("", "sets nothing"),
        ("[grid", "not a sweep file"),
    ],
)
def test_a_bad_grid_is_refused_before_any_cell_runs(tmp_path, capsys, grid, cause):
    assert run(tmp_path, grid=grid) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "cells").exists()


def test_a_sweep_never_replaces_a_users_report(tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "report.html").write_text("mine")
    assert run(tmp_path) == 2
    assert "report.html is not as fwh_mi wrote it" in capsys.readouterr().err
    assert (tmp_path / "mine" / "report.html").read_text() == "mine"


def test_a_task_needs_no_package_to_travel_and_refuses_a_worker_that_differs(tmp_path):
    import cloudpickle

    task = cloudpickle.dumps(inspect.unwrap(cells._portable)({"method": 0}, "cpu"))
    with pytest.raises(RuntimeError, match="a worker has {'method'"):
        cloudpickle.loads(task)({})
    script = "import pickle, sys; sys.modules['fwh_mi'] = None; pickle.load(sys.stdin.buffer)({})"
    done = subprocess.run([sys.executable, "-c", script], input=task, capture_output=True)
    assert b"RuntimeError: a worker cannot import fwh_mi" in done.stderr


def test_a_scheduler_without_workers_is_reported(tmp_path):
    from distributed import LocalCluster

    def log(line):
        if "no workers" in line:
            raise KeyboardInterrupt

    todo = [cells.Cell.of(points("chain", 0, 1)[0])]
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=0, **options) as cluster, pytest.raises(KeyboardInterrupt):
        cells.run_cells(todo, tmp_path, "cpu", cluster.scheduler_address, log)


def test_the_scoreboard_follows_its_numbers():
    def verdict(*changes):
        row = {"sweep": "gpt2", "status": "done", "worst_r2": 0.9, "post_style_worst_r2": 0.9}
        board = scoreboard([row | change for change in changes])
        return next(claim["verdict"] for claim in board if claim["claim"] == "Post 11")

    assert verdict({}) == "reproduced"
    assert verdict({}, {"worst_r2": 0.5}) == "partly"
    assert verdict({"worst_r2": 0.5, "post_style_worst_r2": 0.5}) == "not reproduced"
    assert verdict({"status": "NOT CONVERGED"}) == "incomplete"


def test_a_published_trend_needs_a_trend_and_a_published_figure_is_no_ceiling():
    def holds(claim, rows):
        (found,) = (each for each in scoreboard(rows) if each["claim"] == claim)
        return [check["holds"] for check in found["checks"]]

    def noisy(last):
        cell = {"sweep": "noise", "noise": 0.1, "head": "joint", "status": "converged"}
        return [cell | {"steps": 400, "dims": 11}, cell | {"steps": 2000, "dims": last}]

    assert [holds("Paper 3", noisy(last))[1] for last in (11, 13)] == [False, True]
    sampled = {"sweep": "joint", "targets": "sampled", "gap": 0, "status": "NOT CONVERGED"}
    assert [holds("Post 9", [sampled | {"worst_r2": r2}])[1] for r2 in (0, 0.25)] == [False, True]


def test_one_bad_point_breaks_a_claim_about_every_point():
    rows = [
        {"sweep": "factors", "status": "converged", "head": "joint", "factors": n}
        | {"encode_overlap": 0.1 * (n == 8), "encode_e1": 0}
        for n in (2, 4, 6, 8)
    ]
    assert [c["verdict"] for c in scoreboard(rows) if c["claim"] == "Post 6"] == ["partly"]
    rows[-1]["status"] = "NOT CONVERGED"
    assert [c["verdict"] for c in scoreboard(rows) if c["claim"] == "Post 6"] == ["incomplete"]


def test_the_published_verdicts_are_those_of_the_published_rows():
    published = json.loads(PUBLISHED.read_text())
    page = PUBLISHED.parent.with_suffix(".md").read_text()
    for claim in scoreboard(published["rows"]):
        assert f"| {claim['claim']} | {claim['published']} | {claim['verdict']} |" in page
