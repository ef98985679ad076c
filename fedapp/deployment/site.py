"""`fedapp site`: check everything, then stay connected."""

import logging
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

import httpx
import msgspec
import numpy as np

from fedapp import files
from fedapp.arithmetic import use_one_thread
from fedapp.deployment.consortium import Kit, host_and_port, read_kit
from fedapp.deployment.diagnosis import UnreachableError, check_connection
from fedapp.deployment.guarded import GuardedClient
from fedapp.deployment.node import SuperNode
from fedapp.errors import FedappError, listed
from fedapp.federation.client import Holding
from fedapp.settings import Reading, SiteSettings
from fedapp.tables.reading import check_named_columns, read_table
from fedapp.tables.splits import hold_out

RETRY_SECONDS = 2
log = logging.getLogger(__name__)


def open_kit(path: Path, key: Path | None, address: str) -> Kit:
    kit = read_kit(path)
    if not (key or kit.key):
        raise FedappError(f"{path} has no key, as this site made its own. Name that with --key.")
    kit = msgspec.structs.replace(
        kit, key=key.read_text(errors="replace") if key else kit.key, address=address or kit.address
    )
    host_and_port(kit.address)
    return kit


def open_data(site: str, path: Path, settings: SiteSettings) -> Callable[[bool], Holding]:
    """A private run needs the file read row by row, so each way is read when first asked for."""
    reading = settings.part(Reading)

    @cache
    def holding(is_private: bool) -> Holding:
        table = read_table(path, reading, is_private=is_private)
        check_named_columns(reading, [table])
        offered = listed([*table.number_names, *table.texts], 50)
        log.info(
            "Read %s rows from %s. Label: %s. On offer: %s.",
            f"{table.rows:,}", path, reading.label, offered,
        )  # fmt: skip
        return Holding(site, reading.label, table, partial(hold_out, table, np.arange(table.rows)))

    holding(bool(settings.max_epsilon))
    return holding


def serve(
    kit: Kit, data: Callable[[bool], Holding], settings: SiteSettings, folder: Path
) -> NoReturn:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.locked(folder / ".lock", f"This site is running already, in {folder}."):
        handler = logging.FileHandler(folder / "site.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("fedapp").addHandler(handler)
        use_one_thread()
        client, said = GuardedClient(data, settings, folder), ""

        if spent := client.ledger.spent():
            log.info("Epsilon spent so far: %g.", spent)

        def say(text: str) -> None:
            nonlocal said
            if text != said:
                log.info("%s", said := text)

        connected = (
            f"Connected to {kit.address} as {kit.site}. What it sends is logged in {folder}."
        )
        while True:
            try:
                node = SuperNode(kit, folder, check_connection(kit))
                node.serve(client.answer, partial(say, connected))
            except UnreachableError as error:
                say(f"{error} Trying again.")
            except httpx.HTTPError:
                say("The connection broke, or another process is using this kit. Trying again.")
            time.sleep(RETRY_SECONDS)
