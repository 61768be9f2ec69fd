"""The examples in the manual, for the tests that run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language="python"):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found, f"{page} has no {language} example"
    return found
