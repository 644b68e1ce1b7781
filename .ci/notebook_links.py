"""A MkDocs hook. MkDocs turns a page's links to `.md` files into `.html`, but not a notebook's."""

import re


def on_page_content(html: str, **_: object) -> str:
    return re.sub(r'(href="\.\./[\w-]+)\.md', r"\1.html", html)
