"""The progress bar and the tables in a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedapp.errors import listed, printable
from fedapp.runs.folder import COEFFICIENTS, MODEL, REPORT
from fedapp.runs.progress import Progress, Watcher, estimate_text, metric_name, metric_text

WAYS = {
    "federated": "federated",
    "adapted": "adapted",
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


class TimeLeft(progress.ProgressColumn):
    """By the pace of the cycles so far. It counts on through the baselines, which say nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.end = (0, 0.0), 0.0  # the first step seen and its time; the likely end

    def note(self, step: Progress, now: float) -> None:
        if not 0 < self.first[0] < step.cycle:
            self.first = (step.cycle, now)
            self.end = 0.0
            return
        pace = (now - self.first[1]) / (step.cycle - self.first[0])
        self.end = now + pace * (step.cycles * (1 + step.baselines) - step.cycle)

    def render(self, task: progress.Task) -> Text:
        seconds = round(self.end - task.get_time())
        return Text(f"about {seconds // 60}:{seconds % 60:02} left" if seconds > 0 else "")


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    screen = console(stderr=True)
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        time_left := TimeLeft(),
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
                bar.update(task, completed=step.cycle, total=step.cycles * (1 + step.baselines))
                time_left.note(step, bar.get_time())

        yield watch


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table, soft_wrap=False)


def show_run(metrics: dict[str, Any], folder: Path) -> None:
    """The closing tables, from `metrics.json`."""
    sites, cycles = len(metrics["sites"]), len(metrics["history"])
    rows = f"{metrics['test']['federated']['rows']:,} test rows"
    kept = f"cycle {metrics['chosen-cycle']} of {cycles}"
    kept = f"a blend after {cycles} cycles" if metrics.get("members") else kept
    trained = f"{metrics['strategy']} over {sites} sites: {kept}"
    if not cycles:
        trained = "A linear model" if (folder / COEFFICIENTS).exists() else "The stored model"
    if "positive" in (details := metrics.get("details", {})):
        rows += printable(f", of which {details['cases']:,} are cases ({details['positive']!r})")
    print(f"\n{trained}, on {rows}")
    _show_measures(metrics)
    if (gain := metrics.get("gains", {}).get("adapted-over-federated")) and gain["value"]:
        text = estimate_text("loss", gain["value"], (gain["low"], gain["high"]))
        print(f"Adapting the model to each site lowers the loss by {text}.")
    if held_out := metrics.get("held-out"):
        rows = f"{held_out['test']['federated']['rows']:,} rows"
        print(printable(f"At {listed(held_out['sites'])}, which did not train it, on {rows}"))
        _show_measures(held_out)
        if not held_out["details"] and held_out["intervals"]["federated"]:
            print("These are as the site has worked them out and rounded them.")
    if turns := metrics.get("left-out-in-turn"):
        for key, mean in list(turns["across-sites"].items())[:1]:
            text = estimate_text(key, mean["value"], (mean["low"], mean["high"]))
            print(f"Leaving out each site in turn, the mean {metric_name(key)} there is {text}.")
    for caveat in metrics.get("caveats", ()):
        print(f"Mind: {printable(caveat)}")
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
    where = f"The model is in {folder}, and the" if (folder / MODEL).exists() else "The"
    print(f"{where} report is {folder / REPORT}")


def _show_measures(block: dict[str, Any]) -> None:
    """With the federated model's 95% intervals."""
    ways = {way: own for way, own in block["test"].items() if way != "adapted"}
    (_, federated), *others = ways.items()
    intervals = block.get("intervals", {}).get("federated", {})
    show_table(
        ["", *(WAYS[way] for way in ways)],
        (
            [
                metric_name(key),
                estimate_text(key, value, intervals.get(key)),
                *(metric_text(key, own[key]) for _, own in others),
            ]
            for key, value in federated.items()
            if key != "rows" and value is not None
        ),
    )
