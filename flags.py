"""The command line, made from the settings."""

import argparse
import dataclasses
import difflib
import functools
import re
import shlex
from typing import Any, NoReturn

from config import FIELDS, VERSION, Names, UserError, check, describe_limits, flag, preset_values


def read(field: dataclasses.Field[Any], name: str, text: str) -> Any:
    """A flag's value, however it was typed: `CUDA`; `100000`, `100_000`, `100,000`, `1e5` or `100k`."""
    value: Any = text.strip().lower() if field.metadata["allowed"] else text
    if field.type is not str:
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
            value = value.replace(",", "")
        try:
            value = float(re.sub(r"k$", "e3", value))
        except ValueError:
            value = None
        if value is None or (field.type is int and not value.is_integer()):
            kind = "a whole number" if field.type is int else "a number"
            raise UserError(f"{name} must be {kind} {describe_limits(field)}, not {text!r}")
        value = int(value) if field.type is int else value
    check(field, value, name)
    return value


class Parser(argparse.ArgumentParser):
    """Makes flags from settings. It reports only the flags given, and a mistake as one line."""

    def __init__(self, description: str | None, add_help: bool = True) -> None:
        super().__init__(description=description, epilog="@FILE stands for the flags in it.", add_help=add_help)
        self.formatter_class = functools.partial(argparse.RawTextHelpFormatter, max_help_position=44, width=120)
        self.argument_default, self.allow_abbrev, self.fromfile_prefix_chars = argparse.SUPPRESS, False, "@"
        self.add_argument("--version", action="version", version=f"tcsr {VERSION}")

    def add_setting(
        self, field: dataclasses.Field[Any], name: str = "", default: str = "", help: str = "", group: Any = None
    ) -> None:
        name, text = name or flag(field.name), help or field.metadata["help"]
        text += f"; {describe_limits(field)}" if field.metadata["allowed"] else ""
        text += f" [{default}]" if default else ""
        add = functools.partial((group or self).add_argument, name, dest=field.name, help=text.replace("%", "%%"))
        if field.type is bool:
            add(action=argparse.BooleanOptionalAction)
        elif field.type is Names:
            add(metavar="NAME", nargs="+", action="extend")
        else:
            kind = {int: "N", float: "X", str: "NAME"}[field.type]  # type: ignore[index]
            add(metavar=kind, type=functools.partial(read, field, name))

    def convert_arg_line_to_args(self, arg_line: str) -> list[str]:
        return shlex.split(arg_line.lstrip("\ufeff").removesuffix("\\"), comments=True)

    def given(self, argv: list[str] | None) -> dict[str, Any]:
        try:
            given, unknown = self.parse_known_args(argv)
        except (ValueError, RecursionError) as error:
            self.error(f"cannot read the flags in an @FILE: {error}")
        if unknown:
            mistyped = [word.partition("=")[0] for word in unknown if re.match("--?[A-Za-z]", word)]
            hints = (f"; the nearest to {word} is {self.nearest(word)}" for word in mistyped)
            self.error(f"unrecognized arguments: {' '.join(unknown)}{''.join(hints)}")
        return vars(given)

    def nearest(self, word: str) -> str:
        """The flag that `word` abbreviates, as `--lr` does, or else that is spelled most like it."""
        known, bare = [name for name in self._option_string_actions if name[:2] == "--"], word.lstrip("-").lower()
        short = [name for name in known if name[2:].startswith(bare) or bare == "".join(re.findall(r"-(\w)", name))]
        return difflib.get_close_matches("--" + bare, short or known, n=1, cutoff=0)[0]

    def error(self, message: str) -> NoReturn:
        raise UserError(" ".join(message.split()))


def training_parser(preset: str) -> Parser:
    about = f"Train an agent, or carry on with an unfinished run. In brackets: the `{preset}` preset's values."
    parser, groups = Parser(about, add_help=False), dict[str, Any]()
    parser.usage = "%(prog)s --game NAME [--tcsr] [any other setting]"
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the values of any --preset given")
    special = dict(game="or --env", preset="paper on a GPU, else small; gym with --env", device="cuda if there is one")
    for name, value in (preset_values(preset) | special).items():
        field, title = FIELDS[name], FIELDS[name].metadata["group"]
        groups[title] = groups.get(title) or parser.add_argument_group(title)
        shown = f"{value:g}" if field.type is float else "" if field.type is Names else str(value)
        parser.add_setting(field, default=shown, group=groups[title])
    return parser


def preset_for(given: dict[str, Any], device: str) -> tuple[str, str]:
    name = "gym" if "env" in given else "paper" if given.get("device", device) == "cuda" else "small"
    where = {"gym": "with --env", "paper": "on a GPU", "small": "on a CPU (--preset quick is faster)"}[name]
    return (given["preset"], "as asked") if "preset" in given else (name, f"the default {where}")


def parse(argv: list[str] | None, device: str = "cpu") -> dict[str, Any]:
    given = training_parser(preset_for({}, device)[0]).given(argv)
    if "help" in given:
        training_parser(preset_for(given, device)[0]).print_help()
        raise SystemExit(0)
    if ("game" in given) == bool(given.get("env", "").strip()) and "offline" not in given:
        raise UserError("name a game, as in --game Breakout, or else an environment, as in --env CartPole-v1")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
