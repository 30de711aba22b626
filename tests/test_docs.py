"""The manual's Python snippets run as they stand, a page at a time, and its links lead somewhere."""

import re

import harness
import pytest

ROOT = harness.TESTS.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def snippets(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(snippets(page)))
    done = harness.python("page.py", cwd=tmp_path)
    assert done.returncode == 0 and "Finished after" in done.stderr, done.stderr


def test_every_link_has_its_file_and_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ], (page.name, anchor)
