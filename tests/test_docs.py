"""The README and the docs are true: their snippets run, in order, and their links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"(<!-- not run: [^\n]*-->\s*)?^```(python|bash)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)")

# One process runs a whole page, so that its Python snippets share their names and pay for the imports once.
RUNNER = """
import subprocess
for _language, _code in {snippets!r} if __name__ == "__main__" else ():
    if _language == "bash":
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", _code], check=True)
    else:
        exec(_code, globals())
"""


def snippets(page):
    return [(language, code) for skipped, language, code in SNIPPET.findall(page.read_text()) if not skipped]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    folder, runner = tmp_path / "page", tmp_path / "runner.py"
    shutil.copytree(ROOT / "examples", folder / "examples")
    runner.write_text(RUNNER.format(snippets=snippets(page)))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run = subprocess.run([sys.executable, runner], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in LINK.findall(SNIPPET.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
