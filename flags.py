"""The command line, made from the settings."""

import argparse
import dataclasses
import functools
import re
from typing import Any, NoReturn

from config import FIELDS, Names, UserError, check, describe_limits, flag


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

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description,
            formatter_class=functools.partial(argparse.RawTextHelpFormatter, max_help_position=44, width=120),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )

    def add_setting(self, field: dataclasses.Field[Any], name: str = "", default: str = "", help: str = "") -> None:
        name, text = name or flag(field.name), help or field.metadata["help"]
        if field.metadata["allowed"]:
            text += f"; {describe_limits(field)}"
        text += f" [{default}]" if default else ""
        if field.type is bool:
            self.add_argument(name, dest=field.name, help=text, action=argparse.BooleanOptionalAction)
        elif field.type is Names:
            self.add_argument(name, dest=field.name, help=text, metavar="NAME", nargs="+", action="extend")
        else:
            kind = {int: "N", float: "X", str: "NAME"}[type(field.default)]
            self.add_argument(name, dest=field.name, help=text, metavar=kind, type=functools.partial(read, field, name))

    def error(self, message: str) -> NoReturn:
        raise UserError(" ".join(message.split()))


def parse(argv: list[str] | None) -> dict[str, Any]:
    """The settings given to `train.py`."""
    parser = Parser("Train an agent, or carry on with an unfinished run. In brackets: the `paper` preset's values.")
    parser.usage = "%(prog)s --game NAME [--tcsr] [any other setting]"
    special = {"game": "required online", "preset": "paper on a GPU, else small", "device": "cuda if there is one"}
    for name, field in FIELDS.items():
        default = f"{field.default:g}" if field.type is float else "" if field.type is Names else str(field.default)
        parser.add_setting(field, default=special.get(name, default))
    given = vars(parser.parse_args(argv))
    if "game" not in given and "offline" not in given:
        raise UserError("name a game, as in --game Breakout")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
