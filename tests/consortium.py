"""A real coordinator and real sites, as processes on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

from fedapp.deployment.consortium import Consortium
from fedapp.engines.processes import free_port
from tests.processes import marked, survivors, wait_until
from tests.relay import Relay


def hear_ctrl_c():
    """A job in a script's background ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Processes:
    """Commands in the background, each with its log."""

    command = (sys.executable, "-m", "fedapp")

    def __init__(self, folder):
        self.folder, self.processes = folder, {}

    def start(self, name, *arguments, **variables):
        with (self.folder / f"{name}.log").open("w") as log:
            command = [*self.command, *map(str, arguments)]
            self.processes[name] = subprocess.Popen(
                command,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                preexec_fn=hear_ctrl_c,
                env=os.environ | variables,
            )
        return self.processes[name]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, name, text):
        wait_until(lambda: text in self.log(name) or self.processes[name].poll() is not None, 120)
        assert text in self.log(name), self.log(name)


class Deployment(Processes):
    def __init__(self, folder, files, options):
        super().__init__(folder)
        self.files, self.options = {path.stem: path for path in files}, options
        self.address = f"127.0.0.1:{free_port()}"
        self.consortium = Consortium(folder / "c")
        if not self.consortium.folder.exists():
            Consortium.create(folder / "c", self.address, [], list(self.files))
        self.relays = {name: Relay(self.address) for name in self.files}

    def start_coordinator(self):
        self.start("coordinator", "coordinator", "c", "--listen", self.address)
        self.wait_for("coordinator", "Sites can connect")

    def start_sites(self, *names, options=()):
        for name in names:
            kit = self.consortium.kit_path(name)
            self.start(
                name,
                "site",
                kit,
                "--data",
                self.files[name],
                "--folder",
                name,
                "--address",
                self.relays[name].address,
                *self.options,
                *options,
                no_proxy="*",
            )
        for name in names:
            self.wait_for(name, "Connected to")

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()

    def submit(self, out, *options):
        return self.start("train", "train", "c", "--out", out, *options)

    def finish(self, status=0):
        assert self.processes["train"].wait(120) == status, self.log("train")
        return self.log("train")

    def train(self, out, *options, status=0):
        self.submit(out, *options)
        return self.finish(status)

    def superlink(self):
        commands = ((process, process.cmdline()) for process in survivors(self.mark))
        return next(p for p, words in commands if words[1].endswith("flower-superlink"))

    def kill_in_mid_round(self, name):
        """Between its training and the end of its reply."""
        self.relays[name].hold_an_upload()
        self.kill(name)
        self.relays[name].cut()
        self.relays[name].flowing.set()


@contextmanager
def deployed(folder, files, *options):
    with marked() as mark:
        deployment = Deployment(folder, files, options)
        deployment.mark = mark
        deployment.start_coordinator()
        deployment.start_sites(*deployment.files)
        yield deployment
    for relay in deployment.relays.values():
        relay.close()
