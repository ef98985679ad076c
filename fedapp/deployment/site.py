"""`fedapp site`: check everything, then stay connected."""

import logging
import time
from functools import lru_cache, partial
from pathlib import Path
from typing import NoReturn

import httpx
import msgspec

from fedapp import files
from fedapp.deployment.consortium import Kit, host_and_port, read_kit
from fedapp.deployment.diagnosis import UnreachableError, check_connection
from fedapp.deployment.guarded import GuardedClient, Reader
from fedapp.deployment.node import SuperNode
from fedapp.errors import FedappError, listed
from fedapp.federation.site.data import SiteData, read_table
from fedapp.settings import Reading, SiteSettings
from fedapp.tables.reading.tables import check_named_columns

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


def open_data(site: str, path: Path, settings: SiteSettings) -> Reader:
    """A run may need the file read in another way: row by row, or for another task."""

    @lru_cache(maxsize=2)
    def read(reading: Reading, is_private: bool) -> SiteData:
        table = read_table(path, reading, is_private=is_private)
        check_named_columns(reading, [table])
        offered = [name for name in (*table.number_names, *table.texts) if name != table.amount]
        log.info(
            "Read %s rows from %s. Label: %s, for %s. On offer: %s.",
            f"{table.rows:,}", path, reading.label, table.task, listed(offered, 50),
        )  # fmt: skip
        if unlabelled := sum(table.unlabelled.values()):
            log.info("Left out %s rows without a label.", f"{unlabelled:,}")
        for note in table.notes:
            log.info("%s", note)
        return SiteData(site, reading.label, table)

    read(settings.part(Reading), bool(settings.max_epsilon))
    return read


def serve(kit: Kit, data: Reader, settings: SiteSettings, folder: Path) -> NoReturn:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.locked(folder / ".lock", f"This site is running already, in {folder}."):
        handler = logging.FileHandler(folder / "site.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("fedapp").addHandler(handler)
        client = GuardedClient(data, settings, folder)
        said = ""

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
