"""`key=value` arguments to a checked config, and mistakes to short messages."""

import dataclasses
import difflib
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, cast, get_args

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pnpscale.config.paths import leave_job_directory
from pnpscale.config.schema import REQUIRED, check_values, flat, settings
from pnpscale.errors import UserError
from pnpscale.storage import locate, reaching

Config = TypeVar("Config")

RECORD_ONLY = ("data.fingerprint", "train.defaults")  # in a run's config.yaml, but not settings
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def run_command(name: str, schema: type[Config], action: Callable[[Config], object]) -> None:
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        print(help_text(name, schema))
        return
    try:
        with reaching("The storage"):
            config = parse(name, schema, arguments)
            leave_job_directory(config)
            action(config)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def parse(name: str, schema: type[Config], arguments: Sequence[str]) -> Config:
    fields = {key: field for key, field, _ in settings(schema())}
    groups, overrides = _groups(name), []
    literals: dict[str, str | list[str] | None] = {}
    for argument in _with_files(arguments, fields, groups):
        key, equals, value = argument.partition("=")
        if not equals:
            raise UserError(f"'{argument}' is not of the form key=value. See --help.")
        _check_key(key, value, fields, groups)
        # Hydra's grammar rejects or rewrites ordinary paths, class names and regular expressions.
        if key in fields and fields[key].type in (str, str | None) and value.lower() == "null":
            if fields[key].type is str:
                raise UserError(f"{key} needs a value. If null is its name, write {key}=\"'{value}'\".")
            literals[key] = None
        elif key in fields and fields[key].type in (str, str | None):
            literals[key] = _literal(value)
        elif key in fields and fields[key].type == list[str]:
            items = value[1:-1].split(",") if re.fullmatch(r"\[.*\]", value) else [value]
            literals[key] = [_literal(item.strip()) for item in items if item.strip()]
        else:
            # `++` lets a mapping take a new entry; the key itself was checked above.
            overrides.append(argument if key in fields or key in groups else f"++{argument}")
    ConfigStore.instance().store(f"{name}_schema", schema)
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            composed = compose(name, overrides)
        for key, literal in literals.items():
            OmegaConf.update(composed, key, literal, merge=False)
        if missing := sorted(OmegaConf.missing_keys(composed)):
            raise UserError(
                "\n".join(f"{key}= is required: {fields[key].metadata['help']}" for key in missing)
            )
        config = cast(Config, OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException) as error:
        lines = (str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause and str(cause))
        raise UserError(": ".join(lines)) from None
    check_values(config)
    return config


def help_text(name: str, schema: type) -> str:
    lines = [f"usage: python -m pnpscale.{name} key=value ...", "", textwrap.dedent(f"    {schema.__doc__}")]
    lines += ["  config=", "      A YAML file with any of these keys. The command line wins over it."]
    for group, options in _groups(name).items():
        lines += [f"  {group}={'|'.join(options)}", f"      Sets several keys; see configs/{group}."]
    for key, field, value in settings(schema()):
        shown = " (required)" if value == REQUIRED else "" if value is None else str(value)
        choices = ", ".join(map(str, field.metadata["choices"]))
        text = field.metadata["help"] + (f" Choices: {choices}." if choices else "")
        lines += [
            f"  {key}={shown}",
            *textwrap.wrap(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
    return "\n".join(lines)


def _groups(command: str) -> dict[str, list[str]]:
    entries = yaml.safe_load((CONFIGS / f"{command}.yaml").read_bytes())["defaults"]
    names = (name for entry in entries if isinstance(entry, dict) for name in entry)
    return {name: sorted(file.stem for file in (CONFIGS / name).glob("[!_]*.yaml")) for name in names}


def _with_files(
    arguments: Sequence[str], fields: dict[str, dataclasses.Field[Any]], groups: dict[str, list[str]]
) -> list[str]:
    """With each `config=FILE` turned into arguments, which give way to the others and to their presets."""
    given = dict(argument.partition("=")[::2] for argument in arguments)
    if "config" not in given:
        return list(arguments)
    try:
        keys = flat(yaml.safe_load(locate(_literal(given["config"])).read_bytes()))
    except yaml.YAMLError as error:
        raise UserError(f"{given['config']} is not YAML: {error}") from None
    if not keys:
        raise UserError(f"{given['config']} holds no keys. Write them as `key: value`.")
    for group in groups.keys() & given.keys():
        if given[group] in groups[group]:
            for key in flat(yaml.safe_load((CONFIGS / group / f"{given[group]}.yaml").read_bytes())):
                keys.pop(key if key in keys else f"{group}.{key}", None)
    for key, value in keys.items():
        if value is None and not (key in fields and NoneType in get_args(fields[key].type)):
            raise UserError(f"{key} has no value in {given['config']}.")
    kept = {key: value for key, value in keys.items() if value is not None and key not in RECORD_ONLY}
    from_file = [text for key, value in kept.items() if key not in given for text in _arguments(key, value)]
    return from_file + [argument for argument in arguments if not argument.startswith("config=")]


def _arguments(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}.{name}={item}" for name, item in value.items()]
    if isinstance(value, list):
        return [f"{key}=[{','.join(map(str, value))}]"]
    return [f"{key}='{value}'" if str(value).lower() == "null" else f"{key}={value}"]


def _check_key(
    key: str, value: str, fields: dict[str, dataclasses.Field[Any]], groups: dict[str, list[str]]
) -> None:
    if key in groups:
        if value not in groups[key]:
            raise UserError(f"{key}={value} is not allowed: it must be one of {', '.join(groups[key])}.")
        return
    parent = fields.get(key.rpartition(".")[0])
    if key in fields or (parent and parent.type == dict[str, int]):
        return
    same_ending = [known for known in fields if known.endswith(f".{key.rpartition('.')[2]}")]
    close = difflib.get_close_matches(key.lower(), fields, n=1, cutoff=0.8) or same_ending
    close = close or difflib.get_close_matches(key.lower(), fields, n=1, cutoff=0.5)
    hint = f"Did you mean {' or '.join(close)}?" if close else "See --help for the keys."
    raise UserError(f"Unknown key '{key}'. {hint}")


def _literal(text: str) -> str:
    """Without the quotes that Hydra users add, and with `${` kept from OmegaConf's interpolation."""
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return text.replace("${", "\\${")
