"""From a YAML file and `key=value` overrides to a Config."""

import contextlib
import dataclasses
import os
import re
import shlex
import typing
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from ocnn._conventions import is_point_suffix
from ocnn._support import override, suggest
from ocnn.train._config.checks import check_config
from ocnn.train._config.schema import CONFIG_VERSION, Config, validated


def load_config(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), schema: type[Config] = Config
) -> Config:
    """Reads a config from a YAML file, and checks it.

    Args:
        path: The YAML file. Unless it sets `output`, that becomes `runs/<name of the file>`.
        overrides: Texts such as "train.epochs=5", each of which replaces the value of one key.
        schema: `Config`, or a subclass of it for a task that has more keys.

    Returns:
        An instance of `schema`, with the default for every key that is not given.

    Raises:
        ValueError: The file is not valid YAML, or a key is unknown or has a bad value.

    Example:
        >>> from pathlib import Path
        >>> from ocnn.train import load_config
        >>> _ = Path("objects.yaml").write_text("task: classification")
        >>> load_config("objects.yaml", ["train.epochs=5"]).train.epochs
        5
    """
    path = Path(path)
    settings = _read_yaml(path)
    for text in overrides:
        _apply_override(text, settings)
    config = config_from_dict(settings, schema)
    config.output = config.output or str(Path("runs", path.stem))
    return config


def config_from_dict(settings: dict[str, Any], schema: type[Config] = Config) -> Config:
    # The version is checked first, or the keys of a later one would be reported as mistakes.
    if str(version := settings.get("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise ValueError(
            f"The config has version {version!r}, and this ocnn reads version {CONFIG_VERSION}. "
            "If a newer ocnn wrote it, upgrade."
        )
    config = validated(_merged(_defaults(schema), _normalize(settings, schema, "", schema)), schema)
    check_config(config)
    return config


def config_to_yaml(config: Config) -> str:
    return yaml.safe_dump(
        dataclasses.asdict(config), sort_keys=False, allow_unicode=True, default_flow_style=None
    )


class _Unquoted(str):
    """Text that is a number or a truth value if it looks like one, where no schema says."""


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert.

    YAML's own guesses would turn a class named `no` into False and a folder `00` into 0.
    """

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value.lower() in ("", "~", "null")
        text = super().construct_scalar(node)
        return None if is_null else _Unquoted(text) if node.style is None else text

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key.value, str) or key.value in mapping:
                problem = "a key is repeated or is not plain text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping


def _read_yaml(path: Path) -> dict[str, Any]:
    _check_is_not_a_run(path)
    try:
        # The parser decodes the bytes itself: UTF-8, or UTF-16 with a byte order mark.
        with path.open("rb") as file:
            settings = yaml.load(file, _TextLoader)
    except yaml.reader.ReaderError as error:
        _check_is_not_points(path)
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as such.") from error
    except yaml.YAMLError as error:
        _check_is_not_points(path)
        cause = " ".join(str(error).split())
        if re.search(rb"\t|\xc2\xa0", path.read_bytes()):
            cause += ". It has tabs or no-break spaces: replace them by plain spaces."
        elif glued := re.search(rb"(?m)^ *(\w[\w ]*:[^\s]+)", path.read_bytes()):
            cause += f". {glued[1].decode(errors='replace')!r} lacks a space after the colon."
        raise ValueError(f"{path} is not valid YAML: {cause}") from error
    if not isinstance(settings, dict):
        _check_is_not_points(path)
        raise ValueError(
            f"{path} is not a config: it should hold `key: value` lines, with a space after the "
            "colon."
        )
    return settings


def _check_is_not_a_run(path: Path) -> None:
    """Explains the likely mistake of giving a run where its config is expected."""
    if path.is_dir():
        folder, what = path, "a folder"
    elif path.is_file() and zipfile.is_zipfile(path):
        folder, what = path.parent, "a checkpoint or another archive"
    else:
        return
    config = folder / "config.yaml"
    if path.is_file() or not config.is_file():
        _check_is_not_points(path)
    raise ValueError(
        f"{path} is {what}, and training takes a YAML config. To resume a run, give its config"
        f"{f', {config}' if config.is_file() else ''}. To train on from its weights, add "
        f"{override('train.init', path)} output=FOLDER."
    )


def _check_is_not_points(path: Path) -> None:
    """Explains why `path` is no config, if it is a point file or a folder that is not a run's."""
    is_data = not any(path.glob("*.ckpt")) if path.is_dir() else is_point_suffix(path)
    if is_data:
        raise ValueError(
            f"Training takes a YAML config, and {path} is not one. To write one for point files: "
            f"ocnn inspect {shlex.quote(str(path))} --config site.yaml"
        )


def _apply_override(setting: str, settings: dict[str, Any]) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"Write the override {setting!r} as key=value, as in train.epochs=5.")
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    # Anything else is taken as typed, so that a path may hold " #" or ": ".
    is_yaml = text.startswith(("[", "{", "'", '"')) or text == "null"
    try:
        settings[name] = yaml.load(text, _TextLoader) if is_yaml else _Unquoted(text)
    except yaml.YAMLError as error:
        raise ValueError(
            f"The value in {setting!r} is not valid YAML. If it has spaces, put the whole "
            "override in quotes, as in 'data.classes={ground: 2, building: 6}'."
        ) from error


def _defaults(schema: type) -> dict[str, Any]:
    """A task's schema may give a section other defaults than that section's class has."""
    return {
        key.name: key.default_factory()
        for key in dataclasses.fields(schema)
        if callable(key.default_factory)
    }


def _merged(default: Any, given: Any) -> Any:
    default = vars(default) if dataclasses.is_dataclass(default) else default
    if not (isinstance(default, dict) and isinstance(given, dict)):
        return given
    return default | {name: _merged(default.get(name), item) for name, item in given.items()}


def _normalize(value: Any, kind: Any, key: str, schema: type) -> Any:
    """Checks the shape of `value` against the type `kind`, and lets one item stand for a list."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _guessed(value)
    if origin is list:
        items = [] if value in (None, "") else value if isinstance(value, list) else [value]
        return [_normalize(item, arguments[0], key, schema) for item in items]
    if origin is not dict and not dataclasses.is_dataclass(kind):
        if isinstance(value, list | dict):
            raise ValueError(f"{key} takes plain values, not {value!r}.")
        return "" if value is None and kind is str else value
    for name, item in value.items() if isinstance(value, dict) else [(value, None)]:
        _check_space_after_colon(name, item, key)
    if not isinstance(value, dict | None):
        raise ValueError(f"{key} takes `name: value` entries, not {value!r}.")
    kinds = dict.fromkeys(value or (), arguments[1]) if origin else typing.get_type_hints(kind)
    tidied = {}
    for name, item in (value or {}).items():
        full_key = f"{key}.{name}" if key else name
        if name not in kinds:
            raise ValueError(f"Unknown key {full_key!r}. {_suggest_key(full_key, kinds, schema)}")
        tidied[name] = _normalize(item, kinds[name], full_key, schema)
    return tidied


def _guessed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _guessed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_guessed, value))
    if isinstance(value, _Unquoted):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        for number in int, float:
            with contextlib.suppress(ValueError):
                return number(re.sub(r"\.(?=inf$)", "", value))
    return str(value) if isinstance(value, str) else value


def _check_space_after_colon(name: Any, value: Any, key: str) -> None:
    """YAML reads `{ground:2}` as the name "ground:2" without a value."""
    if value is None and isinstance(name, str) and re.search(r":\S", name):
        raise ValueError(
            f"{key or 'The config'} has {name!r}, which lacks a space after the colon. Write "
            f"{re.sub(r':(?=[^ ])', ': ', name)!r}, and in a shell put the override in quotes."
        )


def _suggest_key(key: str, siblings: dict[str, Any], schema: type) -> str:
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
