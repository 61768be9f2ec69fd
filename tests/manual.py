"""The examples in the manual, for the tests that run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def text_of(page):
    """No two pages have one name, whatever their folders."""
    (path,) = DOCS.rglob(page)
    return path.read_text(encoding="utf-8")


def blocks(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)
    assert found, f"{page} has no {language} example"
    return found
