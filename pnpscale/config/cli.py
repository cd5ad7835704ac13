"""`key=value` arguments to a checked config, and mistakes to short messages."""

import argparse
import contextlib
import dataclasses
import difflib
import itertools
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, cast, get_args

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pnpscale.config.paths import OUTPUTS, leave_job_directory
from pnpscale.config.schema import REQUIRED, assign, check_values, flat, settings
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate, reporting_outages

Groups = dict[str, dict[str, Path]]  # the file of each option

RECORD_ONLY = ("data.fingerprint", "train.defaults")  # in a run's config.yaml, but not settings
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def run_command[Config](name: str, schema: type[Config], action: Callable[[Config], object]) -> None:
    flags = argparse.ArgumentParser(f"pnpscale.{name}", add_help=False, allow_abbrev=False)
    flags.add_argument("-h", "--help", action="store_true")
    flags.add_argument("-m", "--multirun", action="store_true")
    flags.add_argument("-c", "--cfg", choices=["job"])
    flags.add_argument("--resolve", action="store_true")  # values are always shown resolved
    flags.add_argument("-cd", "--config-dir", type=Path)
    given, arguments = flags.parse_known_args()
    if given.help:
        print(help_text(name, schema))
        return
    try:
        with reporting_outages("The storage"):
            jobs = _sweep(arguments) if given.multirun else [arguments]
            configs = [parse(name, schema, each, given.config_dir) for each in jobs]
            _separate_outputs(configs)
            for number, (config, own) in enumerate(zip(configs, jobs, strict=True)):
                if given.multirun:
                    print(f"#{number}: {' '.join(own)}", flush=True)
                if given.cfg:
                    print(OmegaConf.to_yaml(config), end="")
                else:
                    leave_job_directory(config)
                    action(config)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def parse[Config](
    name: str, schema: type[Config], arguments: Sequence[str], folder: Path | None = None
) -> Config:
    """`folder` may hold the user's own options, as in preset/mine.yaml."""
    fields = {key: field for key, field, _ in _keys(schema)}
    groups, overrides = _groups(name, folder), []
    for argument in _with_files(
        [each.lstrip("+") for each in arguments], fields, groups, RECORD_ONLY + getattr(schema, "UNUSED", ())
    ):
        key, equals, value = argument.partition("=")
        if not equals:
            raise UserError(f"'{argument}' is not of the form key=value. See --help.")
        _check_key(key, value, fields, groups)
        # `++` lets a mapping take a new entry; the key itself was checked above.
        overrides.append(argument if key in groups else f"++{key}={_for_hydra(key, value, fields)}")
    if folder:
        overrides.append(f"hydra.searchpath=[{_quoted(f'file://{folder.absolute()}')}]")
    ConfigStore.instance().store(f"{name}_schema", schema)
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            composed = compose(name, overrides)
        if missing := sorted(OmegaConf.missing_keys(composed)):
            raise UserError(
                "\n".join(f"{key}= is required: {fields[key].metadata['help']}" for key in missing)
            )
        config = cast(Config, OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException) as error:
        lines = (str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause and str(cause))
        raise UserError(": ".join(lines).replace("++", "")) from None
    check_values(config)
    return config


def _keys(schema: type) -> list[tuple[str, dataclasses.Field[Any], Any]]:
    return [entry for entry in settings(schema()) if not entry[0].startswith(getattr(schema, "UNUSED", ()))]


def _sweep(arguments: list[str]) -> list[list[str]]:
    def values(argument: str) -> list[str]:
        with contextlib.suppress(HydraException):  # a path or a name that is outside Hydra's grammar
            (override,) = OverridesParser.create().parse_overrides([argument])
            if override.is_discrete_sweep():
                return [f"{override.key_or_group}={value}" for value in override.sweep_string_iterator()]
        return [argument]

    return list(map(list, itertools.product(*map(values, arguments))))


def _separate_outputs(configs: list[Any]) -> None:
    """Jobs of a sweep that name the same place each get a numbered folder in it, as in Hydra."""
    places = [
        (config, key, value)
        for config in configs
        for key, _, value in settings(config)
        if key in OUTPUTS and value
    ]
    for number, (config, key, value) in enumerate(
        places if len({value for *_, value in places}) < len(places) else ()
    ):
        assign(config, key, f"{value.rstrip('/')}/{number}")


def _for_hydra(key: str, value: str, fields: dict[str, dataclasses.Field[Any]]) -> str:
    """Hydra's grammar would reject or rewrite ordinary paths, class names and regular expressions."""
    kind = fields[key].type if key in fields else None
    if kind is str and value.lower() == "null":
        raise UserError(f"{key} needs a value. If null is its name, write {key}=\"'{value}'\".")
    if kind == list[str] and not re.fullmatch(r"\$\{.*\}", value):
        items = value[1:-1].split(",") if re.fullmatch(r"\[.*\]", value) else [value]
        return f"[{','.join(_quoted(_unquoted(item.strip())) for item in items if item.strip())}]"
    return _quoted(_unquoted(value)) if kind in (str, str | None) and value.lower() != "null" else value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" else text


def help_text(name: str, schema: type) -> str:
    lines = [f"usage: python -m pnpscale.{name} key=value ...", "", textwrap.dedent(f"    {schema.__doc__}")]
    lines += ["  config=", "      A YAML file with any of these keys. The command line wins over it."]
    lines += [
        "  --multirun, --cfg job, --config-dir FOLDER",
        "      As in Hydra: sweep, show the config, add presets.",
    ]
    for group, options in _groups(name).items():
        lines += [f"  {group}={'|'.join(options)}", f"      Sets several keys; see configs/{group}."]
    for key, field, value in _keys(schema):
        shown = " (required)" if value == REQUIRED else "" if value is None else str(value)
        choices = ", ".join(map(str, field.metadata["choices"]))
        text = field.metadata["help"] + (f" Choices: {choices}." if choices else "")
        lines += [
            f"  {key}={shown}",
            *textwrap.wrap(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
    return "\n".join(lines)


def _groups(command: str, folder: Path | None = None) -> Groups:
    entries = yaml.safe_load((CONFIGS / f"{command}.yaml").read_bytes())["defaults"]
    if folder and not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder.")
    return {
        name: {
            file.stem: file
            for root in (folder or CONFIGS, CONFIGS)
            for file in sorted((root / name).glob("[!_]*.yaml"))
        }
        for entry in entries
        if isinstance(entry, dict)
        for name in entry
    }


def _with_files(
    arguments: Sequence[str],
    fields: dict[str, dataclasses.Field[Any]],
    groups: Groups,
    unused: tuple[str, ...],
) -> list[str]:
    """With each `config=FILE` turned into arguments, which give way to the others and to their presets."""
    given = dict(argument.partition("=")[::2] for argument in arguments)
    if "config" not in given:
        return list(arguments)
    try:
        keys = flat(yaml.safe_load(locate(_unquoted(given["config"])).read_bytes()))
    except yaml.YAMLError as error:
        raise UserError(f"{given['config']} is not YAML: {error}") from None
    if not keys:
        raise UserError(f"{given['config']} holds no keys. Write them as `key: value`.")
    for group in groups.keys() & given.keys():
        if given[group] in groups[group]:
            for key in flat(yaml.safe_load(groups[group][given[group]].read_bytes())):
                keys.pop(key if key in keys else f"{group}.{key}", None)
    keys = {key: value for key, value in keys.items() if not key.startswith(unused)}
    for key, value in keys.items():
        if value is None and not (key in fields and NoneType in get_args(fields[key].type)):
            raise UserError(f"{key} has no value in {given['config']}.")
    kept = {key: value for key, value in keys.items() if value is not None}
    from_file = [text for key, value in kept.items() if key not in given for text in as_arguments(key, value)]
    return from_file + [argument for argument in arguments if not argument.startswith("config=")]


def as_arguments(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}.{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [f"{key}=[{','.join(map(str, value))}]"]
    return [f"{key}='{value}'" if str(value).lower() == "null" else f"{key}={value}"]


def _check_key(key: str, value: str, fields: dict[str, dataclasses.Field[Any]], groups: Groups) -> None:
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
