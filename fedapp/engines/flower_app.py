"""What `flwr run` starts. Importing it readies the process for Flower's simulation engine."""

import os
from pathlib import Path

from fedapp.engines.private_ray import private_environment
from fedapp.engines.serving import server_app, simulated_client
from fedapp.federation.flower.client_app import client_app
from fedapp.federation.flower.internals import hasten_simulation
from fedapp.federation.flower.signals import Signals

os.environ.setdefault("FEDAPP_RUNS", str(Path.home() / "fedapp-runs"))
if not Signals.of_this_process():  # a coordinator starts no Ray
    os.environ.update(private_environment())
    # Ray passes a message of over 100 kB through its object store, and reports each task.
    os.environ.setdefault("RAY_max_direct_call_object_size", "8000000")
    os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
    hasten_simulation()
# Ray's workers import from the working folder first. That is wherever the background SuperLink
# once started, perhaps another checkout, so move to the code that was submitted.
os.chdir(Path(__file__).parents[2])

server = server_app
client = client_app(simulated_client)
