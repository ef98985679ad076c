"""One run to its folder, with checkpoints on the way, on any engine."""

from collections.abc import Callable
from pathlib import Path

from fedapp.errors import FedappError, RefusalError, listed
from fedapp.federation.server.agreeing import changed_sites
from fedapp.federation.server.sites import Sites
from fedapp.federation.server.steps import evaluate, federate
from fedapp.reports.run_report import run_report
from fedapp.runs import folder as run_folder
from fedapp.runs import storing
from fedapp.runs.checkpoint import changes, checkpoints_beside
from fedapp.runs.metrics import metrics
from fedapp.runs.progress import Progress, Watcher
from fedapp.runs.run import Run
from fedapp.settings import Settings

Connect = Callable[[float], Sites]  # waits for so many seconds for the sites that are offline


def train_to_folder(settings: Settings, watch: Watcher, connect: Connect) -> None:
    folder = Path(settings.out)
    # After `fedapp train` is killed its run goes on, so a resuming one waits and may find it done.
    with checkpoints_beside(folder, settings.site_timeout if settings.resume else 0) as checkpoints:
        is_there = (folder / run_folder.MODEL).exists()
        if is_there and settings.resume and not settings.overwrite:
            watch(Progress(_check_finished(folder, settings, connect), is_notice=True))
            return
        run_folder.check_free(folder, settings.overwrite or settings.resume)
        sites = connect(settings.site_timeout)
        try:
            finished = federate(sites, settings, watch, checkpoints)
        except RefusalError:
            if sites.are_simulated and not settings.resume:  # it would only fail again
                checkpoints.discard()
            raise
        _save(finished, folder)
        checkpoints.discard()


def evaluate_to_folder(settings: Settings, watch: Watcher, connect: Connect) -> None:
    run_folder.check_free_to_evaluate(folder := Path(settings.out), settings.overwrite)
    _save(evaluate(connect(settings.site_timeout), settings, watch), folder)


def _save(run: Run, folder: Path) -> None:
    results = metrics(run)
    storing.save(run, folder, results, run_report(run, results))


def _check_finished(folder: Path, settings: Settings, connect: Connect) -> str:
    """What to tell someone who resumes a run that has ended."""
    remedy = "Choose another --out, or add --overwrite."
    if changed := changes(storing.load(folder).settings, settings):
        raise FedappError(f"{folder} holds a finished run with {listed(changed)}. {remedy}")
    stored = run_folder.load_metrics(folder).get("fingerprints")
    if not stored:
        return "This run has finished. It keeps no fingerprint to compare today's data with."
    before = {name: bytes.fromhex(fingerprint) for name, fingerprint in stored.items()}
    sites = connect(0)
    now = sites.identify(settings)
    if changed := changed_sites(before, now, sites.are_simulated):
        raise FedappError(
            f"{folder} holds a finished run, but the data of {listed(changed)} has changed since. "
            f"{remedy}"
        )
    away = sorted(before.keys() - now.keys())
    unchecked = f" The data of {listed(away)} was not compared, as no answer came." if away else ""
    return f"The run is complete already.{unchecked}"
