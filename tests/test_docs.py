"""The docs point at things that exist."""

import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_each_equation_names_a_real_function():
    names = re.findall(r"\| `(\w+\.[\w.]+)` \|$", (ROOT / "docs/reading.md").read_text(), re.MULTILINE)
    assert len(names) == 20 and all(callable(pkgutil.resolve_name(name)) for name in names)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
