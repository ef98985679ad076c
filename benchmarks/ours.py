"""Runs fedapp and prints its cycles as the peers do: ours.py SETTINGS.toml"""

import sys
import time

from fedapp.engines.simulation import simulate
from fedapp.runs.folder import load_metrics
from fedapp.settings import Settings, read_toml

ends = {}
folder = simulate(
    Settings.parse(read_toml(sys.argv[1])), lambda step: ends.update({step.cycle: time.monotonic()})
)
accuracy = load_metrics(folder)["test"]["federated"]["accuracy"]
# A cycle is reported once the next has judged it, so the last report follows no training.
for cycle in range(1, max(ends)):
    print(f"cycle {cycle} accuracy {accuracy:.4f} at {ends[cycle]:.4f} s")
