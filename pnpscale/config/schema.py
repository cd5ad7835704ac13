"""How a setting is declared: its default, help text and allowed values in one place."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import MISSING

from pnpscale.system.errors import UserError

REQUIRED = MISSING


def setting(
    default: Any,
    text: str,
    *,
    choices: tuple[Any, ...] = (),
    least: float | None = None,
    most: float | None = None,
    between: tuple[float, float] | None = None,
) -> Any:
    """`least` and `most` are allowed themselves; the ends of `between` are not."""
    metadata = {"help": text, "choices": choices, "least": least, "most": most, "between": between}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def section(schema: Callable[[], Any]) -> Any:
    return dataclasses.field(default_factory=schema)


def settings(config: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every leaf of a config as (dotted key, field, value)."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from settings(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def assign(config: Any, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    setattr(functools.reduce(getattr, sections, config), name, value)


def flat(record: Any) -> dict[str, Any]:
    """The sections of a config file as dotted keys."""
    keys: dict[str, Any] = {}
    for name, value in record.items() if isinstance(record, dict) else ():
        is_section = isinstance(value, dict) and "." not in str(name)
        keys |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return keys


def check_values(config: Any) -> None:
    for key, field, value in settings(config):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for item in items:
            if item is not None and (expected := _unmet(item, **field.metadata)):
                raise UserError(f"{key}={item} is not allowed: it must be {expected}.")


def _unmet(value: Any, choices: tuple[Any, ...], least: Any, most: Any, between: Any, help: str) -> str:
    if choices and value not in choices:
        return "one of " + ", ".join(map(str, choices))
    if least is not None and (isinstance(value, str) or not value >= least):
        return f"at least {least}"
    if most is not None and not value <= most:
        return f"at most {most}"
    if between and not between[0] < value < between[1]:
        return f"above {between[0]} and below {between[1]}"
    return ""
