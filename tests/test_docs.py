"""The manual: its samples run, its links lead somewhere, and its reference builds."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parent.parent
PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_the_samples_run(page, tmp_path):
    samples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    if not find_spec("tensorflow"):  # `make test-tensorflow` runs these.
        samples = [sample for sample in samples if "import tensorflow" not in sample]
    done = run_python(code="\n".join(samples), cwd=tmp_path, JAX_NUM_CPU_DEVICES=None)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs") and f"({page})" not in PAGES["README.md"]] == []


def test_the_reference_has_the_public_names(tmp_path):
    done = run_python(ROOT / "docs/make_reference.py", tmp_path)
    assert done.returncode == 0, done.stderr
    assert 'id="einsum"' in (tmp_path / "mini_jax.numpy.html").read_text(encoding="utf-8")
