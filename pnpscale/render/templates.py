"""The HTML templates beside this file."""

from typing import Any

import jinja2


def render(name: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("pnpscale.render", "")
    pages = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return pages.get_template(name).render(values)
