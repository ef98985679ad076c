"""Whole commands on small and large inputs: python -m benchmarks.commands [PART ...]"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import cycles
from benchmarks.measure import ROOT, header, measure, row


def table(folder, rows, columns=10, classes=2):
    """A generated CSV: every fifth column is a category, and the others are numbers."""
    if not (path := folder / f"{rows}x{columns}x{classes}.csv").exists():
        rng = np.random.default_rng(0)
        label = rng.integers(0, classes, rows)
        cells = {"y": pa.array([f"class {i}" for i in range(classes)]).take(label)}
        for column in range(columns):
            values = rng.normal(size=classes)[label] / 2 + rng.normal(size=rows)
            words = pa.array(["low", "middle", "high", "very high"]).take(
                np.digitize(values, [-1, 0, 1])
            )
            cells[f"x{column}"] = words if column % 5 == 4 else np.round(values * 10, 2)
        pa.csv.write_csv(pa.table(cells), path)
    return path


def timed(name, *command):
    timing = measure(*command)
    row(name, timing.seconds, timing.megabytes)
    return timing


def simulate(folder, name, *arguments):
    label = ("--label", "y") if isinstance(arguments[0], Path) else ()
    return timed(
        name, "fedapp", "simulate", *arguments, *label, "--out", folder / "run", "--overwrite"
    )


def python(name, script):
    return timed(name, sys.executable, "-c", script)


def start(folder):
    timed("`fedapp --help`", "fedapp", "--help")
    simulate(folder, "`fedapp simulate wdbc`", "wdbc")
    settings = cycles.settings_of("wdbc", 2, "fedavg", 5)
    cycles.write_rows(settings, folder / "wdbc.npz")
    timed(
        "stock Flower, two clients and five cycles",
        *cycles.stock_command(settings, folder / "wdbc.npz"),
    )
    small = table(folder, 300)
    simulate(folder, "simulate, 300 rows", small)
    timed("inspect, 300 rows", "fedapp", "inspect", small, "--label", "y")
    timed(
        "predict, 300 rows", "fedapp", "predict", folder / "run", small, "--out", folder / "p.csv"
    )
    timed("export", "fedapp", "export", folder / "run", "--out", folder / "model.onnx")


def large(folder):
    big = table(folder, 1_000_000, 50)
    timed("inspect, a million rows by 50", "fedapp", "inspect", big, "--label", "y")
    simulate(folder, "simulate, a million rows by 50", big)
    scored = folder / "scored.csv"
    timed(
        "predict, a million rows by 50", "fedapp", "predict", folder / "run", big, "--out", scored
    )
    python(
        "pandas reads that file and writes such a result",
        f"""import pandas as pd
rows = pd.read_csv({str(big)!r})
share = (rows.x0 / 77).astype("float32")
pd.DataFrame(dict(p=rows.y, a=share, b=1 - share)).to_csv({str(scored)!r}, index=False)""",
    )


def judging(folder):
    run = partial(simulate, folder)
    medium = (table(folder, 20_000, 30), "--cycles", 20, "--no-baselines")
    run("20,000 rows by 30, 20 cycles, no baselines", *medium)
    run("the same without importance", *medium, "--importance", "never")
    other, out = table(folder, 100_000, 30), ("--out", folder / "checked")
    timed("evaluate that model on 100,000 rows", "fedapp", "evaluate", folder / "run", other, *out)
    timed("predict them", "fedapp", "predict", folder / "run", other, "--out", folder / "those.csv")
    run("the same run, leaving out each of its four sites", *medium, "--hold-out-each")
    run("a linear model of 100,000 rows by 30", other, "--hidden", "none")


def shapes(folder):
    def run(name, *arguments):
        simulate(folder, name, *arguments, "--no-blend")

    run("simulate, 2,000 columns, 5,000 rows", table(folder, 5000, 2000))
    run(
        "the same, 128 sites, ten cycles",
        table(folder, 5000, 2000),
        "--clients",
        128,
        "--cycles",
        10,
    )
    run("simulate, 100 classes, 20,000 rows", table(folder, 20_000, classes=100))
    run(
        "simulate, Purchase-100's shape, 128 sites, three cycles",
        "purchase-synthetic-100",
        "--clients",
        128,
        "--cycles",
        3,
    )
    medium = table(folder, 20_000)
    common = (medium, "--clients", 8, "--cycles", 30, "--no-baselines")
    for strategy in (
        "fedavgm",
        "fedavg",
        "fedprox",
        "fedadam",
        "fedyogi",
        "fedmedian",
        "scaffold",
        "sequential",
    ):
        run(f"20,000 rows, 8 sites, 30 cycles: {strategy}", *common, "--strategy", strategy)
    run("the same with secure aggregation", *common, "--secure-aggregation")
    run("the same with DP", *common, "--dp-epsilon", 1)
    python(
        "the same through `FederatedClassifier`",
        f"""import fedapp, pandas as pd
X = pd.read_csv({str(medium)!r})
y = X.pop("y")
fedapp.FederatedClassifier(clients=8, cycles=30, blend=False).fit(X, y).predict(X)""",
    )


def growth(folder):
    base = {"rows": 5000, "clients": 12, "cycles": 10}
    for name in ("", *base):
        size = {key: value * (10 if key == name else 1) for key, value in base.items()}
        options = ("--clients", size["clients"], "--cycles", size["cycles"], "--no-early-stopping")
        simulate(
            folder,
            f"ten times the {name}" if name else "5,000 rows, 12 sites, 10 cycles",
            table(folder, size["rows"]),
            *options,
        )
    command = f"simulate location --clients 128 --cycles 3 --overwrite --out {folder / 'run'}"
    for runs in (1, 10):
        script = f"from fedapp.cli import main\nfor _ in range({runs}): main({command.split()})"
        python(f"Location with 128 sites, runs in one process: {runs}", script)


def study(folder):
    command = ("fedapp", "study", ROOT / "configs/quick.toml")
    for cores in "12":
        timed(
            f"`configs/quick.toml`, cores: {cores}",
            *command,
            "--workers",
            cores,
            "--out",
            folder / cores,
        )
    assert (folder / "1/results.csv").read_bytes() == (folder / "2/results.csv").read_bytes()


def private(_):
    """One DP epoch at one of Adult's eight sites, against Opacus as `make_private` sets it up."""
    import opacus
    import torch

    from fedapp.learning.cores import computing
    from fedapp.learning.defaults import for_one_site
    from fedapp.learning.learner import Learner
    from fedapp.learning.optimizer import Stepping
    from fedapp.learning.rows import Rows
    from fedapp.learning.tasks import task_of
    from fedapp.learning.training import Job, train
    from fedapp.privacy.dpsgd import PrivateSteps
    from fedapp.settings import Network, Privacy, Training
    from fedapp.tables.schema import Number, Schema

    def median_seconds(epoch):
        ends = [time.monotonic(), *(epoch() or time.monotonic() for _ in range(7))]
        return statistics.median(np.diff(ends))

    rng = np.random.default_rng(0)
    rows = Rows(rng.normal(size=(5625, 108)).astype("f"), rng.integers(0, 2, (5625, 1)))
    schema = Schema("y", ("a", "b"), (Number("x", 0, 1),) * 108, ())
    learner = Learner.of(task_of(schema), Network(hidden=(64,), activation="tanh"))
    weights = learner.architecture.first_weights(rng)

    def our_epoch(recipe, steps):
        job = Job(learner, weights, rows, steps.schedule(len(rows)), Stepping(0.1, 0), rng, steps)
        list(train(recipe, [job]))

    for size in (32, 469):
        recipe = for_one_site(Training(cycles=30, batch_size=size), len(rows))
        steps = PrivateSteps.plan(learner, len(rows), recipe, Privacy(dp_epsilon=1))
        with computing():
            row(
                f"a DP epoch, batches of {size}",
                median_seconds(partial(our_epoch, recipe, steps)),
                "",
            )
        net = torch.nn.Sequential(torch.nn.Linear(108, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
        data = torch.utils.data.TensorDataset(
            torch.tensor(rows.inputs), torch.tensor(rows.targets[:, 0])
        )
        stock = opacus.PrivacyEngine().make_private(
            module=net,
            optimizer=torch.optim.SGD(net.parameters(), 0.1),
            data_loader=torch.utils.data.DataLoader(data, size),
            noise_multiplier=steps.noise,
            max_grad_norm=1,
        )

        def epoch(net, optimizer, loader):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(inputs), labels).backward()
                optimizer.step()

        row("the same in Opacus", median_seconds(partial(epoch, *stock)), "")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (start, large, judging, shapes, growth, study, private)
    }
    header("work", "seconds", "peak MB")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
