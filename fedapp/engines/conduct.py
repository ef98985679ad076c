"""One run to its folder, with checkpoints on the way, on any engine."""

from collections.abc import Callable
from pathlib import Path

from fedapp.errors import RefusalError
from fedapp.federation import run_folder
from fedapp.federation.checkpoint import Checkpoints, changes, checkpoints_beside
from fedapp.federation.run import Progress, Run, Watcher
from fedapp.reports.run_report import run_report
from fedapp.settings import Settings


def conduct(settings: Settings, watch: Watcher, run: Callable[[Checkpoints], Run]) -> None:
    folder = Path(settings.out)
    # After `fedapp train` is killed its run goes on, so a resuming one waits and may find it done.
    with checkpoints_beside(folder, settings.site_timeout if settings.resume else 0) as checkpoints:
        is_there = (
            settings.resume and not settings.overwrite and (folder / run_folder.MODEL).exists()
        )
        before = run_folder.load(folder)[2] if is_there else None
        if before and before.data == settings.data and not changes(before, settings):
            watch(Progress("The run is complete already.", is_notice=True))
            return
        run_folder.check_free(folder, settings.overwrite)
        try:
            finished = run(checkpoints)
        except RefusalError:
            if settings.data and not settings.resume:  # the same simulation would only fail again
                checkpoints.discard()
            raise
        run_folder.save(finished, folder, run_report(finished))
        checkpoints.discard()
