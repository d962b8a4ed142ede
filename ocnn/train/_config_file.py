"""From a YAML file and `key=value` overrides to a Config."""

import dataclasses
import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ocnn._text import suggest
from ocnn.train._config import CONFIG_VERSION, Config
from ocnn.train._config_checks import check_config


def load_config(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), schema: type[Config] = Config
) -> Config:
    """Reads and checks a config. An override such as "train.epochs=5" replaces a key's value.

    Unless the config says otherwise, the run's output goes to `runs/<name of the file>`.
    """
    path = Path(path)
    settings = _read_yaml(path)
    for override in overrides:
        _apply(override, settings)
    config = config_from_dict(settings, schema)
    config.output = config.output or str(Path("runs", path.stem))
    return config


def config_from_dict(settings: dict[str, Any], schema: type[Config] = Config) -> Config:
    # First, because the keys of a later version would be reported as mistakes.
    if str(version := settings.get("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise ValueError(
            f"The config has version {version!r}, and this ocnn reads version {CONFIG_VERSION}. "
            "If a newer ocnn wrote it, upgrade."
        )
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), _tidy(settings, schema, "", schema))
        config = typing.cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from error
    check_config(config)
    return config


def config_to_yaml(config: Config) -> str:
    return yaml.safe_dump(
        dataclasses.asdict(config), sort_keys=False, allow_unicode=True, default_flow_style=None
    )


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert.

    YAML's own guesses would turn a class named `no` into False and a folder `00` into 0.
    """

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value.lower() in ("", "~", "null")
        return None if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key.value, str) or key.value in mapping:
                problem = "a key is repeated or is not plain text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the parser finds the encoding from the byte order mark.
        with path.open("rb") as file:
            settings = yaml.load(file, _TextLoader)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as such.") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        if {"\t", "\xa0"} & set(path.read_text("utf-8", errors="replace")):
            cause += ". It has tabs or no-break spaces: replace them by plain spaces."
        raise ValueError(f"{path} is not valid YAML: {cause}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} is not a config: it should hold `key: value` lines.")
    return settings


def _apply(override: str, settings: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ValueError(f"Write the override {override!r} as key=value, as in train.epochs=5.")
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    # Anything else is taken as typed, so that a path may hold " #" or ": ".
    is_yaml = text.startswith(("[", "{", "'", '"')) or text == "null"
    try:
        settings[name] = yaml.load(text, _TextLoader) if is_yaml else text
    except yaml.YAMLError as error:
        raise ValueError(f"The value in {override!r} is not valid YAML.") from error


def _tidy(value: Any, kind: Any, key: str, schema: type) -> Any:
    """Checks the shape of `value` against the type `kind`, and lets one item stand for a list."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        items = [] if value in (None, "") else value if isinstance(value, list) else [value]
        return [_tidy(item, arguments[0], key, schema) for item in items]
    if origin is not dict and not dataclasses.is_dataclass(kind):
        if isinstance(value, list | dict):
            raise ValueError(f"{key} takes plain values, not {value!r}.")
        if value is None:
            return "" if kind is str else None
        # OmegaConf would expand "${...}", which may just be part of a name.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
    if not isinstance(value, dict | None):
        raise ValueError(f"{key} takes `name: value` entries, not {value!r}.")
    kinds = dict.fromkeys(value or (), arguments[1]) if origin else typing.get_type_hints(kind)
    tidied = {}
    for name, item in (value or {}).items():
        full_key = f"{key}.{name}" if key else name
        if name not in kinds:
            raise ValueError(f"Unknown key {full_key!r}. {_hint(full_key, kinds, schema)}")
        tidied[name] = _tidy(item, kinds[name], full_key, schema)
    return tidied


def _hint(key: str, siblings: dict[str, Any], schema: type) -> str:
    section, dot, name = key.rpartition(".")
    misplaced = [known for known in _keys(schema) if known.rpartition(".")[2] == name]
    if misplaced:
        return f"Did you mean {' or '.join(map(repr, misplaced))}?"
    hint = suggest(name, siblings)
    return hint.replace(" '", f" '{section}{dot}")


def _keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in typing.get_type_hints(schema).items():
        yield prefix + name
        if dataclasses.is_dataclass(kind):
            yield from _keys(kind, f"{prefix}{name}.")
