"""The command line, made from the settings."""

import argparse
import difflib
import functools
import re
import shlex
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch

from tcsr_lib.config import FIELDS, VERSION, Config, Names, UserError, check, flag, limits, preset
from tcsr_lib.envs import atari, gyms
from tcsr_lib.run import stages
from tcsr_lib.store import compare
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import machine, terminal

# What --help shows.
EVERYDAY = """
    game env env_options tcsr xtra preset seed steps updates start_from out experiment device
    time_limit eval_every sources
""".split()  # noqa: SIM905

# The headings of --help-all, each by the first setting below it.
HEADINGS = {
    "game": "the run",
    "out": "where and how fast",
    "envs": "the environment",
    "encoder": "the networks",
    "simulations": "the search",
    "first_temperature": "exploring",
    "random_share": "replay and targets",
    "batch_size": "learning",
    "eval_episodes": "watching",
    "sources": "XTRA",
}


def read(name: str, called: str, text: str) -> Any:
    """A setting's value, however it was typed: `CUDA`; `100_000`, `100,000`, `1e5` or `100k`."""
    kind = FIELDS[name].type
    value: Any = text.strip().lower() if FIELDS[name].metadata["allowed"] else text
    if kind is not str:
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
            value = value.replace(",", "")
        try:
            value = float(re.sub("k$", "e3", value))
        except ValueError:
            raise UserError(f"{called} must be a number {limits(name)}, not {text!r}") from None
    if kind is int:
        if not value.is_integer():
            raise UserError(f"{called} must be a whole number {limits(name)}, not {text!r}")
        value = int(value)
    check(name, value, called)
    return value


def with_files(words: list[str]) -> list[str]:
    """Put in the place of each @FILE the words in it, split as a shell would."""
    found = []
    for word in words:
        if not word.startswith("@"):
            found.append(word)
            continue
        text = Path(word[1:]).expanduser().read_text("utf-8-sig")
        # Unlike shlex, a shell joins continued lines, and begins no comment inside a word.
        text = re.sub(r"(?<=\S)#", "\0", text.replace("\\\n", ""))
        found += with_files([x.replace("\0", "#") for x in shlex.split(text, comments=True)])
    return found


class Parser(argparse.ArgumentParser):
    """Makes flags from settings. It reports only the flags given, and a mistake as one line."""

    def __init__(self, description: str | None, **options: Any) -> None:
        layout = functools.partial(argparse.RawTextHelpFormatter, max_help_position=44, width=120)
        super().__init__(
            description=description,
            epilog="@FILE stands for the flags in it.",
            formatter_class=layout,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            **options,
        )
        self.add_argument("--version", action="version", version=f"tcsr {VERSION}")
        self.group: Any = self  # the heading that `add_setting` puts flags under

    def add_setting(self, name: str, default: str = "", called: str = "", help: str = "") -> None:
        field = FIELDS[name]
        called = called or flag(name)
        help = help or field.metadata["help"]
        if field.metadata["allowed"]:
            help += f"; {limits(name)}"
        if default:
            help += f" [{default}]"
        add = functools.partial(self.group.add_argument, called, dest=name, help=help)
        if field.type is bool:
            add(action=argparse.BooleanOptionalAction)
        elif field.type is Names:
            add(metavar="NAME", nargs="+", action="extend")
        else:
            add(metavar="NAME" if field.type is str else "N", type=lambda x: read(name, called, x))

    def given(self, argv: list[str] | None) -> dict[str, Any]:
        try:
            words = with_files(sys.argv[1:] if argv is None else argv)
            given, unknown = self.parse_known_args(words)
        except (ValueError, RecursionError) as error:
            self.error(f"cannot read the flags in an @FILE: {error}")
        if unknown:
            problem = f"unrecognized arguments: {' '.join(unknown)}"
            for word in unknown:
                if re.match("--?[A-Za-z]", word):
                    mistyped = word.partition("=")[0]
                    problem += f"; the nearest to {mistyped} is {self.nearest(mistyped)}"
            self.error(problem)
        return vars(given)

    def nearest(self, word: str) -> str:
        """The flag that `word` abbreviates, as `--lr` does, or else the closest in spelling."""
        bare = word.lstrip("-").lower()
        known = [name for name in self._option_string_actions if name.startswith("--")]
        abbreviated = [
            name
            for name in known
            if name.startswith("--" + bare) or bare == "".join(re.findall(r"-(\w)", name))
        ]
        return difflib.get_close_matches("--" + bare, abbreviated or known, n=1, cutoff=0)[0]

    def error(self, message: str) -> NoReturn:
        raise UserError(" ".join(message.split()))


def training_parser(preset: str, everything: bool, env: str = "") -> Parser:
    about = f"Train an agent, or carry on with a run. In brackets: the `{preset}` preset's values."
    parser = Parser(about, add_help=False, usage="%(prog)s --game NAME [--tcsr] [other settings]")
    parser.add_argument("-h", "--help", action="store_true", help="show the everyday settings")
    parser.add_argument("--help-all", action="store_true", help="show every setting")
    values = compare.preset_values(preset, env)
    values["game"] = "or --env"
    values["preset"] = "paper on a GPU, else quick; gym with --env"
    values["device"] = "cuda if there is one"
    for name, value in values.items():
        if everything and name in HEADINGS:
            parser.group = parser.add_argument_group(HEADINGS[name])
        if name in EVERYDAY or (everything and FIELDS[name].metadata):
            shown = f"{value:g}" if isinstance(value, float) else str(value).strip("()")
            parser.add_setting(name, shown)
    return parser


def preset_for(given: dict[str, Any]) -> str:
    if "preset" in given:
        return given["preset"]
    if "env" in given:
        return "gym"
    on_gpu = given["device"] == "cuda" if "device" in given else torch.cuda.is_available()
    return "paper" if on_gpu else "quick"


def begun_with_small(settings: dict[str, Any]) -> bool:
    """Whether these settings have work under way with `small`, which was a CPU's default."""

    def begun(name: str) -> bool:
        try:
            cfg = stages.resolve(preset(name, **settings))
            runs = [cfg]
            if cfg.xtra and not cfg.pretrained:
                runs = [stage.cfg for stage in stages.plan(cfg) if not stage.collect_from]
            folders = [folder for folder in map(RunFolder.of, runs) if folder.config_file.exists()]
            if name == "small" and RunFolder.of(cfg).result() and not cfg.out:
                return False  # it is finished, and `quick` has a folder of its own
            return any(folder.settings().preset == name for folder in folders)
        except UserError:  # they are no settings for that preset, or for what the folders hold
            return False

    return begun("small") and not begun("quick")


def parse(argv: list[str] | None) -> dict[str, Any]:
    """The flags that train.py was given."""
    given = training_parser("paper", everything=True).given(argv)
    if "help" in given or "help_all" in given:
        training_parser(preset_for(given), "help_all" in given, given.get("env", "")).print_help()
        raise SystemExit(0)
    if ("game" in given) == bool(given.get("env", "").strip()) and "offline" not in given:
        raise UserError("name a game (--game Breakout), or else an environment (--env CartPole-v1)")
    return {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}


def read_command(argv: list[str] | None) -> tuple[Config, Names]:
    """The run that train.py's flags ask for, and which settings were typed."""
    given = parse(argv)
    settings = {name: given[name] for name in given if name != "preset"}
    settings["game"] = atari.find_game(given["game"]) if "game" in given else ""
    settings["device"] = given.get("device") or machine.default_device()
    chosen = preset_for(given)
    if chosen == "quick" and "preset" not in given and begun_with_small(settings):
        chosen = "small"
        terminal.say(
            "This was begun with --preset small, and keeps it. --preset quick starts anew."
        )
    cfg = preset(chosen, **settings)
    if cfg.env:
        cfg = gyms.fit(cfg)

    # Warn of what would surprise.
    for name in given:
        if compare.why_idle(cfg, name):
            terminal.warn(f"{flag(name)} has no effect {compare.why_idle(cfg, name)}")
    usual = preset(cfg.preset)
    if cfg.steps != usual.steps and "updates" not in given and not cfg.offline:
        ratio = usual.updates / usual.steps
        terminal.warn(
            f"updates per step have changed from {ratio:.3g} to {cfg.updates / cfg.steps:.3g}:"
            f" add --updates {max(1, round(ratio * cfg.steps))} to keep them"
        )
    games = " ".join([given.get("game", ""), *cfg.sources])
    sticky = re.search(r"[\w/]+-v[05]\b", games, re.IGNORECASE)  # Gymnasium's sticky versions
    if sticky and "sticky_actions" not in given:
        remedy = "add --sticky-actions 0.25 for them"
        terminal.warn(f"the sticky actions of {sticky[0]} are not applied: {remedy}")
    return cfg, tuple(given)
