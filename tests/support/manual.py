"""The code blocks of the manual, for tests that run them as written."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def list_code_blocks(page, section=None):
    """Return the (language, code) pairs of `page`, or of its level 2 heading `section`."""
    text = (DOCS / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def read_code_blocks(page, language, section=None):
    """Return the code of the blocks in `language`."""
    return [code for name, code in list_code_blocks(page, section) if name == language]
