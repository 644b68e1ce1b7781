"""MkDocs hooks that make pages of the notebooks, which lie beside `docs/` and not in it."""

import re
from pathlib import Path
from typing import Any

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files


@event_priority(100)  # Ahead of mkdocs-jupyter, which looks for notebooks among the files.
def on_files(files: Files, config: Any) -> None:
    root = Path(config.config_file_path).parent
    for path in sorted(root.glob("notebooks/*.ipynb")):
        files.append(File(f"notebooks/{path.name}", str(root), config.site_dir, False))


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../notebooks/", "](notebooks/")


def on_page_content(html: str, **_: object) -> str:
    """MkDocs turns a page's links to `.md` files into `.html`, but not a notebook's."""
    return re.sub(r'href="\.\./docs/([\w-]+)\.md', r'href="../\1.html', html)
