"""Presets, schedules, seeds and flags."""

import dataclasses
import re

import pytest
from hypothesis import strategies as st

from properties import given
from tcsr_lib import config
from tcsr_lib.config import UserError
from tcsr_lib.run import flags, stages
from tcsr_lib.show import variants
from tcsr_lib.store import compare


def test_the_papers_schedules():
    cfg = config.preset("paper")
    assert [cfg.steps_due(u) for u in (0, 49_999, 99_998, 99_999, 119_999)] == [
        2000,
        51_000,
        99_996,
        100_000,
        100_000,
    ]
    rates = [cfg.learning_rate_at(u) for u in (0, 499, 999, 99_999, 100_000)]
    assert rates == pytest.approx([0.0002, 0.1, 0.2, 0.2, 0.02])
    assert [cfg.temperature_at(u) for u in (49_999, 50_000, 74_999, 75_000)] == [1, 0.5, 0.5, 0.25]
    assert (cfg.beta_at(0), cfg.beta_at(119_999), cfg.off_policy_steps) == (0.4, 1, 30_000)


def test_the_correction_for_priorities_can_be_scaled_down():
    cfg = config.preset("paper", priority_correction=0.5)
    assert (cfg.beta_at(0), cfg.beta_at(119_999)) == (0.2, 0.5)


def test_a_run_can_end_with_its_last_step_and_no_drop():
    cfg = config.preset("large", updates=100_000, collect_share=1)
    assert cfg.learning_rate_at(999) == cfg.learning_rate_at(99_999) == 0.2
    assert cfg.steps_due(99_998) < cfg.steps_due(99_999) == 100_000


def test_annealing_holds_the_peak_for_half_the_run_and_then_falls_in_a_line():
    cfg = config.preset("paper", anneal=True, collect_share=0.25)  # collection's end makes no drop
    rates = [cfg.learning_rate_at(u) for u in (149, 299, 30_000, 60_000, 90_000, 119_999)]
    assert rates == pytest.approx([0.1, 0.2, 0.2, 0.2, 0.1, 0.2 / 60_000])


def test_the_papers_presets_have_no_imitation():
    assert [config.preset(name).imitation for name in ("paper", "efficientzero", "large")] == [
        0,
        0,
        0,
    ]


def test_quick_keeps_the_benchmarks_protocol():
    cfg = config.preset("quick")
    assert (cfg.capacity, cfg.eval_episodes, cfg.eval_max_frames, cfg.sticky_actions) == (
        100_000,
        32,
        108_000,
        0,
    )


def test_how_the_published_presets_differ():
    def differences(name):
        paper = dataclasses.asdict(config.preset("paper"))
        return {
            key: value
            for key, value in dataclasses.asdict(config.preset(name)).items()
            if value != paper[key]
        }

    released = {"gradient_scale": 0.5, "projector_width": 1024, "predictor_width": 512}
    assert differences("efficientzero") == released | {"preset": "efficientzero"}
    larger = {
        "preset": "large",
        "reanalysed_share": 1,
        "max_frames": 108_000,
        "blocks": 4,
        "envs": 8,
    }
    assert differences("large") == released | larger


@given(st.sampled_from(list(config.PRESETS)), st.integers(256, 200_000), st.integers(1, 300))
def test_any_schedule_starts_with_a_batch_and_spends_its_budget(name, steps, updates):
    cfg = config.preset(name, steps=steps, updates=updates)
    due = [cfg.steps_due(update) for update in range(updates)]
    assert due == sorted(due) and due[0] >= cfg.batch_size
    assert steps - cfg.envs < due[-1] <= steps


def test_no_two_games_share_a_seed():
    seeds = [
        config.preset("paper", seed=seed).seed_for(purpose, i)
        for seed in range(10)
        for purpose in ("game", "evaluation game")
        for i in range(32)
    ]
    assert len(set(seeds)) == 640 and min(seeds) >= 0 and max(seeds) < 2**31


@pytest.mark.parametrize(
    "text", ["100000", "100_000", "100,000", "1e5", "100k", "100K", " 100000\r"]
)
def test_a_number_can_be_written_many_ways(text):
    given = flags.parse(["--game", "Pong", "--steps", text, "--preset", "Small", "--no-compile"])
    assert given == {"game": "Pong", "steps": 100_000, "preset": "small", "compile": False}
    assert type(given["steps"]) is int


@pytest.mark.parametrize("text", ["1,5", "0,997", "nan", "inf", "many", "", "2"])
def test_a_doubtful_number_is_refused(text):
    with pytest.raises(UserError, match="--discount must be.*from 0 to 1"):
        flags.parse(["--game", "Pong", "--discount", text])


def helped(capsys, *arguments):
    with pytest.raises(SystemExit):
        flags.parse(list(arguments))
    return capsys.readouterr().out


def listed(text):
    return re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)


def test_help_shows_the_everyday_settings(capsys):
    shown = listed(helped(capsys, "--help"))
    assert len(shown) == 18 and {"--game", "--tcsr", "--help-all", "--version"} < set(shown)


def test_help_all_shows_every_setting_under_a_heading(capsys):
    groups = helped(capsys, "--help-all").split("\n\n")[3:-1]
    assert [group.split(":")[0] for group in groups] == list(flags.HEADINGS.values())
    settings = [name for name in config.FIELDS if name not in config.FROM_ENV]
    assert listed("\n".join(groups)) == [config.flag(name) for name in settings]


@pytest.mark.parametrize(
    "arguments, updates", [("", 17_500), ("--device cuda", 120_000), ("--preset Smoke", 40)]
)
def test_help_shows_the_preset_that_would_be_used(capsys, arguments, updates):
    assert f"gradient updates; from 1 to 10,000,000 [{updates}]" in helped(
        capsys, "--help", *arguments.split()
    )


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("--optimizer", "--optimiser"),
        ("--lr", "--learning-rate"),
        ("--batch_size=4", "--batch-size"),
        ("-seed", "--seed"),
    ],
)
def test_a_mistyped_flag_gets_the_nearest(typed, meant):
    with pytest.raises(UserError, match=f"nearest to .* is {meant}$"):
        flags.parse(["--game", "Pong", typed, "1"])


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        flags.parse(["--version"])
    assert capsys.readouterr().out == f"tcsr {config.VERSION}\n"


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_come_from_a_file_as_people_write_it(tmp_path, encoding, newline):
    file = tmp_path / "flags"
    file.write_text(
        '--game Pong \\\n\n# mine\n--out "my run"  # here\n--seed\n3\n', encoding, newline=newline
    )
    assert flags.parse([f"@{file}", "--seed", "4"]) == {"game": "Pong", "out": "my run", "seed": 4}
    for content in '--out "open', f"@{file}":
        file.write_text(content)
        with pytest.raises(UserError, match="cannot read the flags"):
            flags.parse([f"@{file}"])


def test_the_lists_of_settings_name_real_ones():
    named = [*compare.FREE, *compare.FIXED, *compare.NETWORK, *flags.EVERYDAY, *flags.HEADINGS]
    named += stages.DATASET + stages.TEACHER + stages.FINE_TUNING
    named += variants.WATCHING + variants.COLLECTING
    for name, others in [*compare.NEEDS.items(), *compare.OVERRULES.items()]:
        named += name, *others.split()
    assert set(named) == {*config.FIELDS, "starts_warm"}
    assert sorted([*compare.FREE, *compare.FIXED]) == sorted(config.FIELDS)


def test_an_unknown_preset_is_named():
    with pytest.raises(UserError, match="--preset must be one of paper, .* not 'huge'"):
        config.preset("huge")
