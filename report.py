"""From runs to the papers' table: scores for each game, then aggregates with their intervals."""

import json
import sys
from pathlib import Path
from typing import Any

from tcsr_lib.config import UserError
from tcsr_lib.run import flags
from tcsr_lib.show import tables, variants
from tcsr_lib.system import files, terminal

# The settings that choose a protocol, in the order of its fields, and their flags.
FILTERS = {
    "preset": "--preset",
    "steps": "--steps",
    "updates": "--updates",
    "eval_max_frames": "--max-frames",
}


def parse(argv: list[str] | None) -> dict[str, Any]:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUNS", help="run folders, or folders that hold them")
    add("--json", action="store_true", help="print the aggregates of one protocol as JSON")
    add("--csv", metavar="FILE", nargs="?", const="", help="write, or print, each seed's score")
    add("--plot", metavar="FILE", help="draw learning curves, gains per game, and XTRA's figures")
    add("--metric", metavar="KEY", help="the key of the log that --plot's curves show [score]")
    add("--baseline", metavar="NAME", help="the variant that others are set against [the plainest]")
    for name, called in FILTERS.items():
        parser.add_setting(name, called=called, help="take only the runs with this")
    return parser.given(argv)


def report(given: dict[str, Any]) -> None:
    folders = variants.find_runs(given["runs"])
    found, notes = variants.gather(folders)
    for i, name in enumerate(FILTERS):
        if name in given:
            found = {protocol: found[protocol] for protocol in found if protocol[i] == given[name]}

    stages = {}
    if "plot" in given:
        from tcsr_lib.show import plots

        if given.keys().isdisjoint(FILTERS):
            stages = plots.stage_panels(folders)
    if not found and not stages:
        problem = f"found no finished run to report in {', '.join(given['runs'])}"
        raise UserError("; ".join([problem, *notes[:3]]))
    if "json" in given and len(found) > 1:
        raise UserError(
            f"--json is for one protocol. Choose with {', '.join(FILTERS.values())}"
            f" among: {'; '.join(map(str, sorted(found)))}"
        )
    baseline = given.get("baseline", "").strip()
    names = sorted(set().union(*found.values()))
    if baseline and baseline not in names:
        raise UserError(f"--baseline must be one of {str(names)[1:-1]}, not {baseline!r}")

    if "plot" in given:
        plots.check_file(given["plot"])
        panels = plots.run_panels(found, given.get("metric", "score").strip(), baseline)
        plots.save(plots.chart(panels | stages), given["plot"])
    elif "metric" in given:
        terminal.warn("--metric has no effect without --plot")

    prints_csv = given.get("csv") == ""
    if prints_csv:
        print(tables.as_csv(found), end="")
    elif "csv" in given:
        with files.writing(Path(given["csv"]).expanduser()) as file:
            file.write(tables.as_csv(found).encode())

    asides = sys.stderr if "json" in given or prints_csv else sys.stdout  # this keeps data clean
    for protocol, table in sorted(found.items()):
        if "json" in given:
            print(json.dumps(tables.aggregates(table), indent=2))
        elif not prints_csv:
            print(f"== {protocol}\n{tables.describe(table, baseline)}")
        print(*tables.gaps(table), "", sep="\n", file=asides)
    asides.writelines(note + "\n" for note in notes)


def main(argv: list[str] | None = None) -> None:
    with terminal.plain_errors():
        report(parse(argv))


if __name__ == "__main__":
    main()
