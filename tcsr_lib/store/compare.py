"""How the settings of two runs differ, and which differences matter."""

from collections.abc import Callable, Iterable
from typing import Any

from tcsr import Architecture
from tcsr_lib.config import FIELDS, Config, UserError, flag
from tcsr_lib.presets import preset_settings
from tcsr_lib.store import legacy

# These say where and how fast a run goes, and not what it is, so they may change on resuming.
SPEED = "device", "compile", "precision", "search"
FREE = *SPEED, "out", "experiment", "time_limit", "sweep_batch", "checkpoint_every", "tensorboard"
FIXED = legacy.ORDER + sorted(FIELDS.keys() - {*legacy.ORDER, *FREE})

# Data can be shared if FRAME agrees, and weights if NETWORK does.
FRAME = "frame_size", "grey"
NETWORK = [name for name in Architecture._fields if name in FIELDS]
NETWORK += "grey", "colours", "projector_width", "predictor_width"

# A setting has no effect unless one of these others is on.
NEEDS = {
    "keep_final": "env",
    "horizon": "lstm_size",
    "tcsr_weight": "tcsr",
    "decoder_batch": "decoder",
    "considered": "gumbel",
    "gumbel_scale": "gumbel",
    "gumbel_floor": "gumbel",
    "prior_weight": "gumbel",
    "uniform_share": "gumbel",
    "value_visits": "gumbel",
    "noise_concentration": "noise_share",
    "priority_correction": "priority_exponent",
    "warm_start": "xtra",
    "mix_sources": "xtra",
    "task_weights": "mix_sources",
    "dataset_steps": "snapshots",
    "dataset_games": "snapshots",
    "window_steps": "xtra offline",
    "dataset_passes": "xtra offline",
    "imitation": "xtra offline",
    "whole_batches": "xtra teachers",
}

# When a setting is on, these others have no effect.
OVERRULES = {
    "out": "experiment",
    "env": "snapshots dataset_steps dataset_games",
    "features": "grey shift encoder blocks",
    "light_dynamics": "one_hot_actions",
    "gumbel": "noise_concentration noise_share",
    "xtra": "all_actions",
    "starts_warm": "first_discount first_td_steps",
    "as_source": "all_actions",
    "offline": "all_actions steps envs max_frames random_share random_hold acting_every"
    " snapshots dataset_steps dataset_games first_temperature detours first_target_every",
    "teachers": "noise_concentration noise_share target_lag value_target reanalysed_share"
    " imitation first_discount stored_latents",
}
NO_FLAG = {"features": "on observations like these", "starts_warm": "with --warm-start"}


def why_idle(cfg: Config, name: str) -> str:
    """Why a setting has no effect, if it has none."""
    needs = NEEDS.get(name, "").split()
    if needs and not any(getattr(cfg, other) for other in needs):
        return "without " + " or ".join(map(flag, needs))
    for other, overruled in OVERRULES.items():
        if getattr(cfg, other) and name in overruled.split():
            return NO_FLAG.get(other, f"with {flag(other)}")
    return ""


def preset_values(preset: str, env: str = "") -> dict[str, Any]:
    defaults = {name: field.default for name, field in FIELDS.items()}
    return defaults | preset_settings(preset, env) | {"preset": preset}


def unusual(cfg: Config) -> dict[str, Any]:
    """The settings that make this another run than its preset's, whatever its game."""
    usual = preset_values(cfg.preset, cfg.env) | {"game": cfg.game}
    return {name: getattr(cfg, name) for name in FIXED if getattr(cfg, name) != usual[name]}


def differences(there: Any, here: Config, names: Iterable[str]) -> str:
    found = []
    for name in names:
        a = getattr(there, name)
        b = getattr(here, name)
        if isinstance(a, tuple):  # a list of games or folders, whose order does not matter
            a = " ".join(sorted(a))
            b = " ".join(sorted(b))
        if a != b:
            called = flag(name) if FIELDS[name].metadata else f"the environment's {name}"
            found.append(f"{called} is {str(a) or 'unset'} there, not {str(b) or 'unset'}")
    return "; ".join(found)


def check_fit(path: Any, there: Any, here: Config, names: Iterable[str]) -> None:
    """Refuse an input that was made with other settings."""
    changed = differences(there, here, names)
    if changed:
        raise UserError(f"{path} does not fit this run: {changed}")


def as_typed(name: str, value: Any) -> str:
    """A setting in few words: `tcsr-weight=5`, `no-mix-sources`."""
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return name if value else f"no-{name}"
    if isinstance(value, float):
        value = str(value).removesuffix(".0")
    if isinstance(value, tuple | list):
        value = "+".join(map(str, value))
    return f"{name}={value}"


def with_paths(cfg: Config, change: Callable[[str], str]) -> Config:
    """`cfg` with `change` applied to the path of each input."""
    return cfg.replace(
        offline=tuple(map(change, cfg.offline)),
        teachers=tuple(map(change, cfg.teachers)),
        pretrained=cfg.pretrained and change(cfg.pretrained),
        start_from=cfg.start_from and change(cfg.start_from),
    )
