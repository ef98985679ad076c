"""The commands for one machine."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedapp.cli.flags import add_command, add_settings, given_settings
from fedapp.errors import FedappError, printable
from fedapp.settings import GROUPS, Holdout, Operation, Privacy, Reading, Settings

if TYPE_CHECKING:
    from fedapp.api.model import Model

FOR_EVALUATE = {
    *Reading.annotations(), *Privacy.annotations(), "site-column", "by", "importance", "test-size",
    "validation-size", "split-seed", "out", "overwrite", "quorum", "site-timeout",
} - {"task", "columns", "audit", "dp-clip"}  # fmt: skip


def add_to(commands: Any) -> None:
    parser = add_command(commands, simulate, "DATA [DATA ...] [options]")
    parser.add_argument("data", nargs="*", metavar="DATA", help="A dataset's name, or your files.")
    add_settings(parser, GROUPS, without=["data", "quorum"])

    parser = add_command(commands, predict, "RUN FILE --out FILE [options]")
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("file", type=Path, metavar="FILE", help="The rows to score.")
    _add_target(parser, "The CSV file to write.")
    _add_model_options(parser)
    parser.add_argument(
        "--id-column", dest="carried", default="", metavar="TEXT", help="A column to copy."
    )
    add_settings(
        parser,
        [Reading],
        [
            "label",
            "task",
            "time",
            "id-column",
            "together",
            "columns",
            "drop",
            "categorical",
            "min-count",
        ],
    )

    parser = add_command(commands, evaluate, "RUN (FILE ... | --consortium FOLDER) --out FOLDER")
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    parser.add_argument("data", nargs="*", metavar="FILE", help="Labelled rows, a file a site.")
    parser.add_argument("--consortium", type=Path, metavar="FOLDER", help="At its real sites.")
    add_settings(parser, GROUPS, without=Settings.annotations().keys() - FOR_EVALUATE)

    parser = add_command(commands, inspect, "FILE --label COLUMN [options]")
    parser.add_argument("file", type=Path, metavar="FILE", help="A site's table.")
    parser.add_argument("--json", action="store_true", help="Print the whole summary as JSON.")
    add_settings(parser, [Reading, Holdout])

    parser = add_command(commands, export, "RUN --out FILE")
    parser.add_argument("run", type=Path, metavar="RUN", help="A run folder.")
    _add_target(parser, "The ONNX file to write.")
    _add_model_options(parser)

    parser = add_command(commands, study, "FILE --out FOLDER [options]")
    parser.add_argument("file", type=Path, metavar="FILE", help="The study's TOML file.")
    parser.add_argument(
        "--out", dest="folder", type=Path, required=True, help="The study's folder."
    )
    parser.add_argument("--address", default="", help="A Ray cluster, instead of this machine.")
    parser.add_argument(
        "--workers", dest="cores", type=int, default=0, metavar="N", help="Cores to use. 0: all."
    )
    add_settings(parser, GROUPS, without=["engine", "workers", *Operation.annotations()])


def simulate(options: Namespace) -> None:
    """Train a federation on this machine, and compare it with pooling and with each site alone.

    DATA is one file to split up, one file for each site, or a dataset: wdbc, digits, heart, adult,
    breast-cancer, location, purchase-N or purchase-synthetic-N, with N of 2, 10, 20, 50 or 100.
    """
    from fedapp.reports.console import progress_bar, show_run
    from fedapp.tables.datasets import settings_for

    settings = settings_for(given_settings(options))
    with progress_bar() as watch:
        from fedapp.engines import simulation
        from fedapp.runs.folder import load_metrics

        folder = simulation.simulate(settings, watch)
    show_run(load_metrics(folder), folder)


def predict(options: Namespace) -> None:
    """Score a file's rows with a trained model.

    The file is read with the run's settings, except those that you give here.
    """
    _check_target(options, options.file)
    given = given_settings(options)
    stated = vars(Settings.parse(given).part(Reading))
    model = _model(options).reading_with(
        **{name: value for name, value in stated.items() if name.replace("_", "-") in given}
    )
    rows, notes = model.write_predictions(options.file, options.target, options.carried)
    for note in notes:
        print(f"Note: {printable(note)}")
    print(f"Wrote {rows:,} predictions to {options.target}")


def evaluate(options: Namespace) -> None:
    """Score a stored model on labelled files, or at real sites, and write a report.

    A table that the model was trained on is scored on its test rows alone, and any other whole.
    """
    from fedapp.reports.console import progress_bar, show_run
    from fedapp.runs.folder import load_metrics
    from fedapp.tables.datasets import settings_for

    settings = settings_for(given_settings(options) | {"start-from": options.run})
    if bool(settings.data) == bool(options.consortium):
        raise FedappError("Give either the files to score, or --consortium.")
    if not settings.out:
        raise FedappError("Say with --out which folder to write.")
    with progress_bar() as watch:
        if options.consortium:
            from fedapp.cli.deployment import submit

            submit(options.consortium, settings, watch, evaluates=True)
        else:
            from fedapp.engines import evaluation

            evaluation.evaluate(settings, watch)
    show_run(load_metrics(Path(settings.out)), Path(settings.out))


def inspect(options: Namespace) -> None:
    """Show how a file is read, and exactly what its summary would tell the coordinator."""
    import numpy as np

    from fedapp.arrays import to_json
    from fedapp.federation.site.data import read_table
    from fedapp.reports.inspection import show_summary
    from fedapp.tables.reading.sources import stem
    from fedapp.tables.reading.tables import check_named_columns
    from fedapp.tables.splits import own_split
    from fedapp.tables.summary import summarise

    settings = Settings.parse(given_settings(options))
    table = read_table(options.file, settings.part(Reading))
    check_named_columns(settings, [table])
    split = own_split(table, np.arange(table.rows), settings.part(Holdout))
    summary = summarise(table, split, settings.min_count)
    if options.json:
        sys.stdout.buffer.write(to_json(summary))
        for note in table.notes:
            print(printable(note), file=sys.stderr)
    else:
        show_summary(stem(options.file), settings, summary, table)


def export(options: Namespace) -> None:
    """Write a model as ONNX, encoding included, for onnxruntime to score raw columns."""
    from fedapp import files

    try:
        from fedapp.api.onnx_export import to_onnx
    except ModuleNotFoundError:
        raise FedappError("Exporting needs the onnx extra: pip install '.[onnx]'.") from None

    _check_target(options, options.run)
    files.write(options.target, to_onnx(_model(options)))
    print(f"Wrote {options.target}")


def study(options: Namespace) -> None:
    """Run a grid of simulations, and write tables and figures.

    A setting given here holds for every run. The same command continues a study that was stopped.
    """
    from fedapp.reports.console import progress_bar, show_table
    from fedapp.studies.grid import read_study
    from fedapp.studies.results import ranking
    from fedapp.studies.study import run_study

    trials = read_study(options.file, given_settings(options))
    with progress_bar() as watch:
        results = run_study(trials, options.folder, options.address, max(options.cores, 0), watch)
    show_table(*ranking(results))
    print(f"results.csv and report.html are in {options.folder}")
    if failed := [result for result in results if result.error]:
        first = ", ".join(f"{key} {value}" for key, value in failed[0].point.items())
        raise FedappError(
            f"{len(failed)} of {len(results)} runs failed; results.csv has each reason. "
            f"The first ({first}): {failed[0].error}"
        )


def _add_model_options(parser: Any) -> None:
    parser.add_argument("--site", default="", metavar="NAME", help="As adapted to that site.")
    parser.add_argument(
        "--threshold",
        dest="risk",
        metavar="X",
        help="The risk to predict from, for the stored one.",
    )


def _model(options: Namespace) -> "Model":
    from fedapp.api.model import load

    model = load(options.run)
    model = model.with_threshold(options.risk) if options.risk else model
    return model.at_site(options.site) if options.site else model


def _add_target(parser: Any, text: str) -> None:
    parser.add_argument("--out", dest="target", type=Path, required=True, metavar="FILE", help=text)
    parser.add_argument("--overwrite", action="store_true", help="Replace that file if it exists.")


def _check_target(options: Namespace, source: Path) -> None:
    if options.target.is_dir() or options.target.resolve() == source.resolve():
        raise FedappError(f"{options.target} is a folder or the input. Choose another --out.")
    if options.target.exists() and not options.overwrite:
        raise FedappError(f"{options.target} exists. Choose another --out, or add --overwrite.")
