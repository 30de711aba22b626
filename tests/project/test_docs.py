"""The manual's commands and Python snippets run as they stand, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import harness
import pytest

ROOT = harness.ROOT
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# A page may use what those before it in its chain have made.
CHAINS = [
    ["README.md", "docs/data.md"],
    ["docs/running.md", "docs/reliability.md", "docs/policies.md"],
    ["docs/writing-agents.md"],
    ["docs/deployment.md"],
]
# `make` runs these tests, TensorBoard has a test of its own, and the last is no command.
NOT_RUN = ("make ", "tensorboard ", "repertory train AGENT")


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


@pytest.mark.slow
@pytest.mark.reverb
@pytest.mark.ray
@pytest.mark.timeout(600)
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain[0])
def test_a_pages_commands_and_snippets_run(chain, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for page in chain:
        lines = [line for block in blocks(ROOT / page, "sh") for line in [*block.splitlines(), "wait ${!:-}"]]
        (tmp_path / "page.py").write_text("\n".join(blocks(ROOT / page, "python")))
        script = "\n".join([*(line for line in lines if not line.startswith(NOT_RUN)), "python page.py"])
        done = subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, timeout=400
        )
        assert done.returncode == 0, (page, done.stderr.decode())


def test_every_page_with_code_is_run_and_the_readme_has_the_examples_loss():
    with_code = {page for page in PAGES if blocks(page, "sh") or blocks(page, "python")}
    assert with_code == {ROOT / page for chain in CHAINS for page in chain}
    assert blocks(ROOT / "README.md", "python")[0] in (ROOT / "examples/custom_loss.py").read_text()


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
