"""The commands for real sites and their coordinator."""

import gc
import logging
import signal
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedapp.cli.flags import Command, add_command, add_settings, given_settings
from fedapp.errors import FedappError
from fedapp.settings import GROUPS, Holdout, Reading, Settings, Simulation, SiteSettings, Terms

if TYPE_CHECKING:
    from fedapp.deployment.consortium import Consortium
    from fedapp.runs.progress import Watcher

HOST_HELP = "A further name or IP address for the certificate. Repeat it for several."
# The rest of a file's reading is for each site to decide.
ASKED_OF_SITES = {"label", "task", "time", "columns", "drop", "min-count"}


def add_to(commands: Any) -> None:
    def on_consortium(command: Command, usage: str = "") -> Any:
        parser = add_command(commands, command, f"FOLDER {usage}")
        parser.add_argument("folder", type=Path, metavar="FOLDER", help="The consortium's folder.")
        return parser

    parser = on_consortium(init, "--address HOST:PORT --site NAME [--site NAME ...]")
    parser.add_argument(
        "--address", required=True, metavar="HOST:PORT", help="Where sites connect."
    )
    parser.add_argument(
        "--site", action="append", default=[], metavar="NAME", help="Repeat it for each."
    )
    parser.add_argument("--host", action="append", default=[], help=HOST_HELP)

    parser = on_consortium(add_site, "NAME [--public-key FILE]")
    parser.add_argument("site", metavar="NAME", help="The new site.")
    parser.add_argument("--public-key", type=Path, metavar="FILE", help="From its `fedapp keygen`.")

    on_consortium(revoke, "NAME").add_argument("site", metavar="NAME", help="The site.")

    parser = on_consortium(renew, "[options]")
    parser.add_argument("--address", default="", metavar="HOST:PORT", help="A new address.")
    parser.add_argument("--host", action="append", default=[], help=HOST_HELP)

    parser = on_consortium(coordinator, "[--listen HOST:PORT]")
    parser.add_argument(
        "--listen",
        default="",
        metavar="HOST:PORT",
        help="By default, the address's port on all interfaces.",
    )

    on_consortium(status)

    parser = on_consortium(train, "--label COLUMN [options]")
    add_settings(
        parser, GROUPS, {*Simulation.annotations(), *Reading.annotations()} - ASKED_OF_SITES
    )

    parser = add_command(commands, keygen, "NAME")
    parser.add_argument("site", metavar="NAME", help="Writes NAME.key and NAME.pub.")

    parser = add_command(commands, site, "KIT --data FILE --label COLUMN [options]")
    parser.add_argument("kit", type=Path, metavar="KIT", help="The file from the coordinator.")
    parser.add_argument("--data", dest="file", type=Path, required=True, help="This site's table.")
    parser.add_argument(
        "--key", type=Path, metavar="FILE", help="The key, if this site made its own."
    )
    parser.add_argument("--address", default="", metavar="HOST:PORT", help="Instead of the kit's.")
    parser.add_argument(
        "--folder", type=Path, help="For logs and models. By default NAME.site, beside the kit."
    )
    parser.add_argument(
        "--check", action="store_true", help="Check kit, file and connection, and stop."
    )
    add_settings(parser, [Terms, Holdout, Reading], without=["seed"])


def init(options: Namespace) -> None:
    """Make a consortium: its certificate authority, and one kit for each site."""
    from fedapp.deployment.consortium import Consortium

    made = Consortium.create(options.folder, options.address, options.host, options.site)
    for name in options.site:
        print(f"Send {made.kit_path(name)} to {name}, as you would a password.")
    print(f"Then start `fedapp coordinator {options.folder}`.")


def add_site(options: Namespace) -> None:
    """Admit a further site. A running coordinator notices by itself."""
    consortium = _consortium(options)
    consortium.add_site(options.site, options.public_key and options.public_key.read_bytes())
    care = "It holds no secret." if options.public_key else "Treat it as a password."
    print(f"Send {consortium.kit_path(options.site)} to {options.site}. {care}")


def revoke(options: Namespace) -> None:
    """Shut a site's key out for good. A running coordinator notices by itself."""
    _consortium(options).revoke(options.site)
    print(f"Revoked {options.site}.")


def renew(options: Namespace) -> None:
    """Give the coordinator a new certificate. The kits stay valid."""
    _consortium(options).renew(options.address, options.host)
    print("Renewed. Restart the coordinator.")
    if options.address:
        print(f"Sites with an earlier kit need `--address {options.address}`.")


def coordinator(options: Namespace) -> None:
    """Run the server that the sites connect to. It stays up."""
    from fedapp.deployment.coordinator import serve

    _become_service()
    serve(_consortium(options), options.listen)


def status(options: Namespace) -> None:
    """Show which sites are online."""
    from fedapp.deployment import training
    from fedapp.reports.console import show_table

    rows, runs = training.status(_consortium(options))
    show_table(["site", "state", "since (UTC)"], rows, left=3)
    print(f"Runs under way: {runs}")


def train(options: Namespace) -> None:
    """Train one model across the consortium's sites. Run it on the coordinator's machine."""
    from fedapp.reports.console import progress_bar, show_run
    from fedapp.runs.folder import load_metrics

    with progress_bar() as watch:
        folder = submit(options.folder, Settings.parse(given_settings(options)), watch)
    show_run(load_metrics(folder), folder)


def submit(consortium: Path, settings: Settings, watch: "Watcher", evaluates: bool = False) -> Path:
    from fedapp.deployment import training
    from fedapp.deployment.consortium import Consortium

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return training.train(Consortium(consortium), settings, watch, evaluates)


def keygen(options: Namespace) -> None:
    """Make a site's own key, so that only its public half ever travels."""
    from fedapp import files
    from fedapp.deployment import keys
    from fedapp.deployment.consortium import check_site_name

    check_site_name(options.site)
    private = Path(f"{options.site}.key")
    public = Path(f"{options.site}.pub")
    key = keys.new_key()
    if private.exists() or public.exists():
        raise FedappError(f"{private} or {public} exists. Move it away first.")
    files.write(private, key.encode(), private=True)
    files.write(public, keys.public_half(key).encode())
    print(f"Send {public} to the coordinator. Keep {private}, for `fedapp site --key`.")


def site(options: Namespace) -> None:
    """Join a consortium with one table. It stays up, and only ever connects outward."""
    from fedapp.deployment import site as service
    from fedapp.deployment.diagnosis import check_connection

    _become_service()
    settings = SiteSettings.parse(given_settings(options))
    kit = service.open_kit(options.kit, options.key, options.address)
    data = service.open_data(kit.site, options.file, settings)
    if options.check:
        check_connection(kit)
        print("The kit, the file and the connection are in order.")
    else:
        folder = options.folder or options.kit.with_suffix(".site")
        service.serve(kit, data, settings, folder)


def _consortium(options: Namespace) -> "Consortium":
    from fedapp.deployment.consortium import Consortium

    return Consortium(options.folder)


def _become_service() -> None:
    """Log to the terminal, and take a service manager's stop signal like Ctrl-C."""
    # Each message leaves large buffers in garbage. So collect as often as Python does by
    # default, but without searching all that has been imported.
    gc.freeze()
    gc.set_threshold(700)
    logger = logging.getLogger("fedapp")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
