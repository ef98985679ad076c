"""Running trials on Ray: on this machine's cores, or on a cluster."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fedapp.engines.private_ray import private_environment
from fedapp.errors import FedappError
from fedapp.runs.metrics import metrics
from fedapp.settings import Coordination, Settings
from fedapp.tables.table import Table

Outcome = dict[str, Any] | str  # the content of metrics.json, or why the run failed
Batch = tuple[dict[str, Table], Sequence[Settings]]


def baseline_key(settings: Settings) -> Settings:
    """Equal for runs with equal baselines, which no strategy has a part in."""
    kept = {name: getattr(settings, name) for name in ("bins", "classes", "horizon", "baselines")}
    return replace(settings, **vars(Coordination(**kept)))


def run_batch(tables: dict[str, Table], batch: Sequence[Settings]) -> Iterator[Outcome]:
    """Runs with one `baseline_key`, so the baselines are trained once for all of them."""
    from fedapp.engines.local import run_locally

    baselines: dict[str, Any] = {}
    for settings in batch:
        try:
            own = replace(settings, baselines=settings.baselines and not baselines, workers=1)
            own = replace(own, adapt=False, importance="never")  # which no table shows
            result = metrics(run_locally(tables, own, lambda _: None))
        except FedappError as error:
            yield str(error)
        except Exception as error:  # a user's own strategy can raise anything
            yield f"{type(error).__name__}: {error}"
        else:
            baselines = baselines or result
            yield result | {
                "test": baselines["test"] | result["test"],
                "pooled-history": baselines["pooled-history"],
                "sites": len(result["sites"]),
            }


@contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _ray(address: str, workers: int) -> Iterator[Any]:
    environment = {"RAY_USAGE_STATS_ENABLED": "0"} if address else private_environment()
    with _with_variables(environment):
        import ray

        options: dict[str, Any] = (
            {} if address else {"num_cpus": workers or None, "include_dashboard": False}
        )
        try:
            ray.init(
                address or "local", logging_level=logging.ERROR, log_to_driver=False, **options
            )
        except ConnectionError:
            raise FedappError(f"No Ray cluster answers at {address}. Check --address.") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def run_all(
    batches: Sequence[Batch], address: str, workers: int
) -> Iterator[tuple[Settings, Outcome]]:
    """Yield each run as it ends. The tables go through Ray, so a cluster needs no files."""
    with _ray(address, workers) as ray:
        distinct = {id(tables): tables for tables, _ in batches}
        stored = {key: ray.put(tables) for key, tables in distinct.items()}
        task = ray.remote(num_cpus=1, max_retries=1)(run_batch)
        pending = {task.remote(stored[id(tables)], batch): list(batch) for tables, batch in batches}
        while pending:
            (stream,), _ = ray.wait(list(pending))
            try:
                outcomes = [ray.get(next(stream))]
            except ray.exceptions.RayError as error:
                outcomes = [f"Its worker died: {type(error).__name__}"] * len(pending[stream])
            for outcome in outcomes:
                yield pending[stream].pop(0), outcome
            if not pending[stream]:
                del pending[stream]
