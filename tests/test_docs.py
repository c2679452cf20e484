"""The docs point at things that exist."""

import pkgutil
import re
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from fakes import tiny
from properties import given
from tables import DISCOUNT, random_tables, search
from tcsr_lib.envs.atari import Step
from tcsr_lib.replay import Replay

ROOT = Path(__file__).parent.parent
GUIDE = (ROOT / "docs/reading.md").read_text()


def test_each_equation_names_a_real_function():
    names = re.findall(r"\| `(\w+\.[\w.]+)` \|$", GUIDE, re.MULTILINE)
    names = [x if x.startswith(("tcsr.", "mcts_kernel.")) else f"tcsr_lib.{x}" for x in names]
    assert len(names) == 21 and all(callable(pkgutil.resolve_name(name)) for name in names)


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def from_the_guide(name):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL):
        exec(code, names)
    return names[name]


@pytest.mark.parametrize("seed", range(20))
def test_the_guides_search_of_one_tree_is_the_batched_search(seed, monkeypatch):
    monkeypatch.setattr("mcts_kernel.TIED", 0)  # the guide has no near ties
    torch.manual_seed(seed)
    tables = random_tables(actions=2 + seed % 5)
    tables["reward"] *= 10.0 ** -(seed % 4)  # small enough, and q's range meets its floor
    tables["value"] *= 10.0 ** -(seed % 4)
    priors = tables["logits"].softmax(1).tolist()

    def model(state, action):
        after = int(tables["next"][state, action])
        return (
            after,
            tables["reward"][state, action].item(),
            tables["value"][after].item(),
            priors[after],
        )

    root = from_the_guide("search")(model, 3, priors[3], 25, DISCOUNT)
    tree = search(tables, [3], False, 25)
    visits = [root.children[a].visits if a in root.children else 0 for a in range(len(priors[0]))]
    assert tree.root_visits[0].tolist() == visits
    assert tree.root_value.item() == pytest.approx(root.value_sum / root.visits, abs=1e-5)


@given(steps=st.integers(1, 30), terminal=st.booleans(), seed=st.integers(0, 9))
def test_the_guides_value_target_is_the_batched_one(steps, terminal, seed):
    torch.manual_seed(seed)
    cfg = tiny(envs=1, steps=30, frame_size=16)  # a return shortens every 9 steps
    rewards = torch.randint(-1, 2, (steps,)).float()
    values = torch.randn(steps)
    frame = torch.zeros(1, *cfg.frame_shape, dtype=torch.uint8)
    replay = Replay(cfg, torch.ones(3), cfg.capacity, frame)
    for t in range(steps):
        ends = torch.tensor([terminal and t == steps - 1]), torch.tensor([False])
        replay.add(torch.tensor([0]), Step(frame, rewards[t, None], *ends, {}))
    replay.value[:steps] = values

    batch = replay.batch(torch.arange(steps))
    for t in range(steps):
        n = max(1, 5 - (steps - t) // 9)
        for k in range(6):
            target = from_the_guide("value_target")(
                rewards, values, terminal, t + k, n, cfg.discount
            )
            assert batch.value_known[k, t] == (target is not None)
            if target is not None:
                assert batch.value[k, t].item() == pytest.approx(float(target), abs=1e-5)
