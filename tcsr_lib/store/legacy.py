"""All that is known of what earlier versions stored. tests/test_formats.py opens their samples."""

from typing import Any

from tcsr_lib.config import FROM_ENV, Config

# A run's config.json lacks the settings that are newer than the run. It then behaved as their
# defaults do, unless they are listed here.
BEFORE: dict[str, Any] = {
    "batch_norm": "pooled",
}

# The folders of experiments and of XTRA's stages are named for their settings in this order.
# Another order would give other names, and finished work would silently be done again.
ORDER = """
    game tcsr seed preset steps updates decoder xtra sources pretrained offline teachers as_source
    all_actions load mix_sources task_weights snapshots dataset_steps dataset_games window_steps
    dataset_passes log_every envs max_frames frame_size grey stack encoder planes blocks
    one_hot_actions lstm_size horizon support resolution projector_width predictor_width simulations
    discount noise_concentration noise_share random_share collect_share acting_every target_every
    target_lag value_target reanalysed_share unroll td_steps priority_exponent priority_correction
    batch_size shift value_weight consistency_weight tcsr_weight gradient_scale optimiser
    learning_rate weight_decay max_gradient_norm decoder_batch eval_episodes eval_max_frames
    eval_every batch_norm sticky_actions start_from env features colours random_hold
    batch_norm_share head_block anneal gumbel considered gumbel_scale imitation whole_batches
""".split()  # noqa: SIM905


def reading(stored: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """Before boards, more observations were taken for pictures. Such a run keeps its reading."""
    return {} if "rows" in stored else {name: getattr(cfg, name) for name in FROM_ENV}


def agents_value(cfg: Config) -> str:
    """The `value_target` that `Agent.value` shows. For earlier runs it is the root's mean."""
    return "improved" if cfg.absorbing else "search"


def chosen(stored: dict[str, Any], unusual: dict[str, Any]) -> list[str]:
    """The settings that a run's user chose. The first runs did not record them.

    For those, take the settings that the run stored and that differ from today's preset.
    """
    return stored.get("chosen", [name for name in unusual if name in stored])
