"""Writing tables and figures to files, for the command line and the papers' reports."""

import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpg.analysis.figures import SINGLE_FIGURE_SIZE, create_axes_grid
from jaxpg.analysis.tables import Table


def create_figure(axes_count: int = 1, max_columns: int = 4) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes. It is independent of pyplot, so it needs no display."""
    axes = create_axes_grid(axes_count, max_columns, Figure)
    figure = axes[0].figure
    assert isinstance(figure, Figure)
    if axes_count == 1:
        figure.set_size_inches(SINGLE_FIGURE_SIZE)
    return figure, axes


def save_figure(figure: Figure, stem: Path) -> None:
    """Write `figure` to `{stem}.png` and `{stem}.pdf`."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"pdf.fonttype": 42}):  # Publishers reject the default Type 3 fonts.
        for suffix in ("png", "pdf"):
            figure.savefig(f"{stem}.{suffix}", dpi=150)
    print(f"Saved {stem}.png and .pdf", file=sys.stderr)


def save_table(table: Table, stem: Path) -> None:
    """Print `table`, and write it to `{stem}.csv`, `{stem}.md` and `{stem}.tex`."""
    print(table)
    stem.parent.mkdir(parents=True, exist_ok=True)
    contents = {"csv": table.to_csv(), "md": table.to_markdown(), "tex": table.to_latex()}
    for suffix, text in contents.items():
        Path(f"{stem}.{suffix}").write_text(text, encoding="utf-8")
