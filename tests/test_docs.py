"""Runs what the manual shows."""

import multiprocessing
import re
from pathlib import Path

import pytest

from tests import scripts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADING = pytest.mark.pretrained

pytestmark = [pytest.mark.docs, pytest.mark.once]


def examples_of(page):
    """Each Python block, with the output that the page shows below it, if any."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def run(script, folder):
    """What `script` prints in a process of its own, which starts with Keras imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["keras"])
    process = context.Process(target=scripts.run_in, args=(folder, str(script)))
    process.start()
    process.join()
    assert process.exitcode == 0, (folder / "stderr").read_text()
    return (folder / "stdout").read_text()


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_prints_what_the_page_shows(page, tmp_path):
    blocks, shown = zip(*examples_of(page), strict=True)
    (tmp_path / "page.py").write_text("print(end='\\f')\n".join(blocks))
    printed = run("page.py", tmp_path).split("\f")
    assert [text if wanted else "" for text, wanted in zip(printed, shown, strict=True)] == [*shown]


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


def test_each_part_of_the_demo_gains_twenty_points_of_accuracy(tmp_path):
    accuracies = re.findall(r"(\d+\.\d)%", run(ROOT / "examples" / "demo.py", tmp_path))
    gains = [
        float(new) - float(old) for old, new in zip(accuracies[::2], accuracies[1::2], strict=True)
    ]
    assert len(gains) == 3
    assert min(gains) > 20
    assert (tmp_path / "gradient_flow.png").stat().st_size > 0
