"""The shipped notebooks, each in a fresh Jupyter kernel."""

from datetime import datetime
from pathlib import Path

from benchmarks.timing import Rows

FOLDER = Path(__file__).parents[1] / "hooks"


def whole() -> Rows:
    import nbformat
    from nbclient import NotebookClient

    yield ["notebook", "seconds", "its slowest cell", "that cell's first line"]
    for path in sorted(FOLDER.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        NotebookClient(notebook, timeout=None, resources={"metadata": {"path": FOLDER}}).execute()
        cells = [
            (_seconds(cell.metadata.execution), cell.source.splitlines()[0])
            for cell in notebook.cells
            if cell.cell_type == "code"
        ]
        slowest, line = max(cells)
        yield [path.stem, f"{sum(seconds for seconds, _ in cells):.0f}", f"{slowest:.0f}", line]


def _seconds(stamps: dict[str, str]) -> float:
    start, end = (datetime.fromisoformat(stamps[f"iopub.status.{s}"]) for s in ("busy", "idle"))
    return (end - start).total_seconds()
