"""Lists and paragraphs for a terminal."""

import re
import textwrap
from collections.abc import Iterable


def short_list(names: Iterable[str], most: int = 5) -> str:
    listed = sorted(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def folder_name(name: str) -> str:
    return re.sub(r"[^\w+#-]", "_", name)[:60]


def labelled(parts: dict[str, list[str]]) -> str:
    lines = []
    for label, texts in parts.items():
        wrapped = (textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False) for text in texts)
        rows = [row for text in wrapped for row in text]
        lines += [f"{'' if number else label:<8}{row}" for number, row in enumerate(rows)]
    return "\n".join(lines)
