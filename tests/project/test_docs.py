"""Runs the Python in the README, the docs and examples/, and follows the pages' links."""

import re
import runpy

import pytest

from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# These take long, or a download: jax/test_examples.py and cache/test_generate.py run them small.
LARGE = re.compile("gpt|generate|moba")
SCRIPTS = [x for x in sorted(ROOT.glob("examples/*.py")) if not LARGE.search(x.name)]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def require_imports(code):
    for package in re.findall(r"\b(jax|flax|optax)\b", " ".join(re.findall(r".*import .*", code))):
        pytest.importorskip(package)


def pages_with_code():
    """A page's blocks share their names, so a block runs with those before it.

    Each page is run up to its first block that imports CuPy, and, on a GPU, to its end.
    """
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        # Blank lines in front make a traceback point at the page's own line.
        blocks = ["\n" * text.count("\n", 0, m.start(1)) + m[1] for m in BLOCK.finditer(text)]
        anywhere = next((i for i, code in enumerate(blocks) if "import cupy" in code), len(blocks))
        if anywhere:
            yield pytest.param(page, blocks[:anywhere], id=page.name)
        if anywhere < len(blocks):
            yield pytest.param(page, blocks, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "blocks"), list(pages_with_code()))
def test_a_page_runs(page, blocks, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    require_imports("".join(blocks))
    names = {"__name__": "__main__"}
    for code in blocks:
        exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_an_example_runs(script, monkeypatch, capsys):
    require_imports(script.read_text(encoding="utf-8"))
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", without_blocks(page))
    for file, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
