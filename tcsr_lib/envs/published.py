"""Published scores: the TCSR paper's Table 1, and the means of XTRA's Table 3.

"EfficientZero, rerun" is the released program, as the TCSR paper ran it again.
"""

import csv
from pathlib import Path
from typing import Any

SCORES: dict[str, dict[str, float]] = {}  # by game, and then by player
_table = csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines())
for _row in _table:
    _game = _row.pop("game")
    SCORES[_game] = {player: float(score) for player, score in _row.items() if score}

PLAYERS = list(_row)
BENCHMARK = [game for game in SCORES if "TCSR" in SCORES[game]]  # Atari 100k's 26 games
HAS_HUMAN_SCORE = {game for game in SCORES if "human" in SCORES[game]}


def normalise(game: str, score: Any) -> Any:
    """0 for random play, and 1 for the human player."""
    random = SCORES[game]["random"]
    return (score - random) / (SCORES[game]["human"] - random)


# XTRA's Table 5.
SHOOTERS = "Assault", "Carnival", "Centipede", "DemonAttack", "Phoenix"
MAZES = "Alien", "Amidar", "BankHeist", "MsPacman", "WizardOfWor"
DIVERSE = (
    "Carnival",
    "Centipede",
    "Phoenix",
    "Pooyan",
    "Riverraid",
    "VideoPinball",
    "WizardOfWor",
    "YarsRevenge",
)


def usual_sources(game: str) -> tuple[str, ...]:
    """A shooter or a maze pretrains on the other four, and any other game on the diverse ones."""
    group = next((group for group in (SHOOTERS, MAZES) if game in group), DIVERSE)
    return tuple(other for other in group if other != game)
