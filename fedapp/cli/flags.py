"""Settings as command-line flags."""

import argparse
import re
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NoReturn, get_args, get_origin

from fedapp.errors import FedappError, suggestion
from fedapp.settings import Group, SiteSettings, is_list, read_toml, split

Command = Callable[[argparse.Namespace], None]


class Parser(argparse.ArgumentParser):
    """Fails with one line where argparse would print every flag."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            # argparse would take a value such as -99,-999 for a flag.
            if re.match(r"-\.?\d", word) and words and re.fullmatch(r"--[\w-]+", words[-1]):
                words[-1] += f"={word}"
            else:
                words.append(word)
        options, unknown = super().parse_known_args(words, namespace)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            known = dict.fromkeys(re.findall(r"(?m)(?:^  |, )(--[\w-]+)", self.format_help()))
            self.error(f"There is no option {flag}. {suggestion(flag, known)}")
        return options, unknown

    def error(self, message: str) -> NoReturn:
        ending = "" if message.endswith((".", "?")) else "."
        raise FedappError(f"{message[0].upper()}{message[1:]}{ending} See `{self.prog} --help`.")


def add_command(commands: Any, command: Command, usage: str) -> argparse.ArgumentParser:
    name = command.__name__.replace("_", "-")
    text = command.__doc__ or ""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=text.splitlines()[0], description=text, usage=f"fedapp {name} {usage}"
    )
    parser.set_defaults(command=command)
    return parser


def add_settings(
    parser: argparse.ArgumentParser, groups: Iterable[type[Group]], without: Collection[str] = ()
) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="A TOML file of settings. Flags override it."
    )
    for group in groups:
        section = parser.add_argument_group(group.__doc__)
        defaults = group().flat()
        for key, annotation in group.annotations().items():
            if key in without:
                continue
            kind, meta = get_args(annotation)
            text = meta.description + (f" Default: {defaults[key]}." if defaults[key] else "")
            options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
            if kind is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif is_list(annotation):
                options = {"action": "extend", "type": split, "metavar": "A,B"}
            elif get_origin(kind) is Literal:
                options = {"metavar": "|".join(get_args(kind))}
            section.add_argument(f"--{key}", dest=key, help=text.replace("%", "%%"), **options)


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    """What the config file says, and over it the flags."""
    flags = {key: getattr(options, key, None) for key in SiteSettings.annotations()}
    stored = read_toml(options.config) if options.config else {}
    return stored | {key: value for key, value in flags.items() if value not in (None, [])}
