"""Runs what the manual shows."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADING = [pytest.mark.slow, pytest.mark.pretrained]

pytestmark = [pytest.mark.docs, pytest.mark.once]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(script, folder):
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(code_of(page)))
    run("page.py", tmp_path)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.name, marks=DOWNLOADING if "pretrained" in path.name else [])
        for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
    ],
)
def test_a_notebook_has_its_outputs_and_runs_from_top_to_bottom(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    assert not re.search(r"site-packages|/tmp/|/home/", path.read_text())
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)


def test_the_demo_learns_digits_in_every_way(tmp_path):
    accuracies = re.findall(r"(\d+\.\d)%", run(ROOT / "examples" / "demo.py", tmp_path))
    assert len(accuracies) == 4
    assert min(map(float, accuracies)) > 90
    assert (tmp_path / "gradient_flow.png").stat().st_size > 0
