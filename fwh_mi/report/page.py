"""One self-contained HTML page, with its figures beside it as files."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from fwh_mi import storage
from fwh_mi.report.terminal import Grid, Summary
from fwh_mi.scores.plots import key_to, render


class Section(NamedTuple):
    heading: str
    content: Figure | Grid
    caption: str


def write_page(folder: Path, summary: Summary, sections: Sequence[Section]) -> None:
    images, stems = dict[str, object](), set[str]()
    for heading, figure, _ in sections:
        if isinstance(figure, Figure):
            if summary.warning:
                figure.suptitle(summary.warning.partition(":")[0], color="#b3261e", weight="bold")
            stem = storage.slug(heading)[:80]
            stem += f"-{len(images)}" * (stem in stems)  # Users' names may differ only in symbols.
            stems.add(stem)
            files = {kind: render(figure, kind) for kind in ("png", "pdf")}
            for kind, data in files.items():
                storage.write_bytes(folder / "figures" / f"{stem}.{kind}", data)
            encoded = base64.b64encode(files["png"]).decode()
            images[heading] = {"data": encoded, "width": round(100 * figure.get_figwidth())}
    templates = Environment(loader=PackageLoader("fwh_mi.report", "."), autoescape=True)
    keyed = [
        s._replace(caption=s.caption + key_to(s.content)) if isinstance(s.content, Figure) else s
        for s in sections
    ]
    page = summary._asdict() | {"sections": keyed}
    html = templates.get_template("page.html").render(page=page, images=images)
    storage.write_bytes(folder / storage.REPORT, html.encode())
