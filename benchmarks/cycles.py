"""Seconds per cycle, beside pfl-research and stock Flower.

    python -m benchmarks.cycles [REPEATS [TABLE, SITES or STRATEGY ...]]

All train one tanh network with Adam, batches of 32 and one local epoch, on the same encoded rows
in equal shares. Start-up and the first cycle are left out. Our cycles include validation.
"""

import re
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT, header, measure, row
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables
from fedapp.randomness import generator
from fedapp.settings import Holdout, read_toml
from fedapp.tables.datasets import settings_for
from fedapp.tables.encoding import Encoder, recode
from fedapp.tables.splits import hold_out

PEERS = ROOT / "benchmarks" / "peers"
CASES = [
    ("location", 32, "fedavg", 20, ["pfl", "stock", "ray"]),
    ("location", 128, "fedavg", 12, ["pfl", "stock", "ray"]),
    ("adult", 8, "fedavg", 20, ["pfl", "stock", "ray"]),
    ("purchase-synthetic-100", 32, "fedavg", 12, ["pfl"]),
    ("location", 32, "sequential", 6, ["stock", "ray"]),
    ("location", 128, "sequential", 4, ["stock", "ray"]),
    ("adult", 8, "sequential", 12, ["stock", "ray"]),
]


def settings_of(data, clients, strategy, cycles):
    recipe = read_toml(ROOT / "configs" / "paper-fedavg.toml")
    task = {"data": data, "clients": clients, "strategy": strategy, "cycles": cycles}
    plain = {"output": "softmax", "dropout": 0, "order": "fixed", "weighting": "rows"}
    return settings_for(recipe | task | plain | {"baselines": False, "early-stopping": False})


def write_rows(settings, path):
    """Our own training and test rows, as we encode them, and our first weights, for the peers."""
    (table,) = (tables := load_tables(settings)).values()
    run = run_locally(tables, replace(settings, cycles=1), lambda _: None)
    schema = run.schema
    split, arrays = hold_out(table, np.arange(table.rows), settings.part(Holdout)), {}
    for suffix, rows in (
        ("", np.random.default_rng(0).permutation(split.training)),
        ("_test", split.test),
    ):
        arrays[f"x{suffix}"] = Encoder(schema).encode(table, rows)[:]
        arrays[f"y{suffix}"] = recode(table.labels, rows, schema.classes)
    start = run.blend.first_weights(generator(settings.seed, "weights"))
    np.savez(path, start=start, **arrays)


def stock_command(settings, rows):
    strategy = "parallel" if settings.strategy == "fedavg" else "sequential"
    config = f"data='{rows}' strategy='{strategy}' clients={settings.clients} "
    config += f"cycles={settings.cycles} hidden={settings.hidden[0]}"
    federation = f"num-supernodes={settings.clients} client-resources-num-cpus=1"
    return (
        "flwr",
        "run",
        PEERS / "stock_flower",
        "--stream",
        "--run-config",
        config,
        "--federation-config",
        federation,
    )


def one_run(who, settings, folder):
    rows = folder / f"{settings.data[0]}.npz"
    if who == "pfl":
        command = (
            sys.executable,
            PEERS / "pfl_peer.py",
            rows,
            settings.clients,
            settings.cycles,
            settings.hidden[0],
        )
    elif who == "stock":
        command = stock_command(settings, rows)
    else:
        own = replace(settings, engine=who, out=str(folder / "run"), overwrite=True)
        (folder / "ours.toml").write_text(own.toml())
        command = sys.executable, "-m", "benchmarks.ours", folder / "ours.toml"
    timing = measure(*command)
    accuracies, ends = np.array(
        re.findall(r"cycle [1-9]\d* accuracy (\S+) at (\S+) s", timing.printed), float
    ).T
    return np.diff(ends).mean(), timing.megabytes, accuracies[-1]


def main(repeats, only):
    header(
        "work",
        "by",
        "s per cycle",
        "peak MB",
        "accuracy",
        "local is faster by",
        "flwr run is faster by",
    )
    over_pfl = []
    with tempfile.TemporaryDirectory() as scratch:
        for *case, others in (c for c in CASES if all(w in map(str, c) for w in only)):
            settings, folder = settings_of(*case), Path(scratch)
            if not (rows := folder / f"{case[0]}.npz").exists():
                write_rows(settings, rows)
            everyone = ["local", *others]
            runs = [[one_run(who, settings, folder) for who in everyone] for _ in range(repeats)]
            medians = dict(zip(everyone, np.median(runs, axis=0), strict=True))
            for who, (seconds, megabytes, accuracy) in medians.items():
                ratios = [
                    seconds / medians[ours][0] if ours in medians and who in rivals else ""
                    for ours, rivals in (("local", ("pfl", "stock")), ("ray", ("stock",)))
                ]
                row(
                    "{}, {} sites, {}".format(*case),
                    who,
                    seconds,
                    megabytes,
                    f"{accuracy:.1%}",
                    *ratios,
                )
            over_pfl += [medians["pfl"][0] / medians["local"][0]] if "pfl" in medians else []
    if over_pfl:
        print(f"\nOver pfl, at the geometric mean: {statistics.geometric_mean(over_pfl):.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:])
