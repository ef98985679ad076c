"""The progress bar and the tables in a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from fedapp.errors import printable
from fedapp.runs.progress import Progress, Watcher, metric_name, metric_text

WAYS = {
    "federated": "federated",
    "pooled": "pooled",
    "boosting": "pooled boosting",
    "alone": "each site alone",
}


def console(*, stderr: bool = False) -> Console:
    """Users' text is never read as markup."""
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not screen.is_terminal:
        screen.width = 200
    return screen


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    screen = console(stderr=True)
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(
        *columns, console=screen, transient=True, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def watch(step: Progress) -> None:
            if step.is_notice or not (screen.is_terminal or step.is_minor()):
                bar.console.print(printable(step.text))
            if not step.is_notice:
                bar.update(task, description=step.text)
            if step.cycles:
                bar.update(task, completed=step.cycle, total=step.cycles)

        yield watch


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table, soft_wrap=False)


def show_run(metrics: dict[str, Any], folder: Path) -> None:
    """The closing table, from `metrics.json`."""
    tested = metrics["test"]
    print(
        f"\n{metrics['strategy']} over {len(metrics['sites'])} sites: "
        f"cycle {metrics['chosen-cycle']} of {len(metrics['history'])}, "
        f"on {tested['federated']['rows']:,} test rows"
    )
    keys = [key for key in tested["federated"] if key != "rows"]
    show_table(
        ["", *map(metric_name, keys)],
        ([WAYS[way], *(metric_text(key, own[key]) for key in keys)] for way, own in tested.items()),
    )
    if audit := metrics["audit"]:
        print(
            "Membership audit: AUC {value:.2f} ({low:.2f} to {high:.2f}). 0.5 is guessing.".format(
                **audit["auc"]
            )
        )
    if (privacy := metrics["privacy"])["dp-epsilon"]:
        public = privacy["dp-public"]
        scope = (
            f"Declared public, and so not covered: {public}" if public else "The scores are noised"
        )
        print(
            "Differential privacy: epsilon {dp-epsilon:g}, delta {dp-delta:g}.".format(**privacy),
            f"{scope}.",
        )
    print(f"The model is in {folder}, and the report is {folder / 'report.html'}")
