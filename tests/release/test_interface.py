"""Documented names, signatures, flags and settings may be added to, but never changed."""

import importlib
import re

import pytest

from tools.compare_with_2x.signatures import accepts_every_call, signature_at
from tools.pin_release import interface

# The pins of 3.0.0 also list these, which no page of its manual shows.
UNDOCUMENTED = re.compile(r":(classes|ckpt_conv_wrapper|OctreeConvBase)\b|\.(max_buffer|method)$")


def new_keywords_last(current, released):
    """A parameter that is given only by name may be added anywhere."""
    old = {name for name, _, _ in released or ()}
    return current and sorted(current, key=lambda p: p[1] == "KEYWORD_ONLY" and p[0] not in old)


def broken_signatures(expected, look_up):
    broken = []
    for path, parameters in expected.items():
        released = parameters and [tuple(parameter) for parameter in parameters]
        try:
            current = look_up(path)
        except (ImportError, AttributeError) as error:
            broken.append(f"{path} is gone: {error}")
            continue
        if not accepts_every_call(new_keywords_last(current, released), released):
            broken.append(f"{path} took {released}, and now takes {current}")
    return broken


@pytest.fixture(params=["core", "train"])
def in_scope(request):
    """Tells whether a path is to be checked. `ocnn.train` is apart because it needs an extra."""
    training = request.param == "train"
    if training:
        pytest.importorskip("ocnn.train", exc_type=ImportError)
    return lambda path: path.startswith("ocnn.train") == training


def test_every_module_still_exports_its_names(pinned, in_scope):
    lost = [
        f"{module}.{name}"
        for module in filter(in_scope, pinned["modules"])
        for exported in [getattr(importlib.import_module(module), "__all__", [])]
        for name in pinned["modules"][module]
        if name not in exported
    ]
    assert not lost


def test_every_name_still_accepts_every_call(pinned, in_scope):
    expected = {
        path: value
        for path, value in pinned["signatures"].items()
        if in_scope(path) and not UNDOCUMENTED.search(path)
    }
    broken = broken_signatures(expected, signature_at)
    assert not broken, "\n".join(broken)


def test_the_registered_operators_still_accept_every_call(pinned):
    broken = broken_signatures(pinned["operators"], interface.operator_signature)
    assert not broken, "\n".join(broken)


def assert_takes_the_same_arguments(command, current, released):
    for key, old in released.items():
        assert key in current, f"{command} has lost {key}"
        new, where = current[key], f"{command} {key}"
        assert (new["nargs"], new["default"]) == (old["nargs"], old["default"]), where
        assert new["required"] <= old["required"], f"{where} is now required"
        if new["choices"] is not None:
            assert old["choices"] is not None, f"{where} now takes only some values"
            assert set(new["choices"]) >= set(old["choices"]), where
    required = [key for key in current.keys() - released.keys() if current[key]["required"]]
    assert not required, f"{command} now requires {required}"


def test_the_ocnn_command_keeps_its_arguments(pinned):
    current = interface.ocnn_commands()
    for command, released in pinned["commands"].items():
        if command.split()[0] == "ocnn":
            assert_takes_the_same_arguments(command, current[command], released)


def test_the_scripts_keep_their_arguments(pinned):
    pytest.importorskip("ocnn.train", exc_type=ImportError)
    for script, released in pinned["commands"].items():
        if script.endswith(".py"):
            current = interface.script_commands(script)[script]
            assert_takes_the_same_arguments(script, current, released)


@pytest.mark.parametrize("name", ["default", "changed"])
def test_environment_variables_keep_their_defaults_and_are_read(pinned, name):
    given, released = (pinned["environments"][name][key] for key in ("given", "in force"))
    current = interface.settings_under(given)
    assert {variable: current.get(variable) for variable in released} == released


def test_config_keys_keep_their_defaults(pinned):
    pytest.importorskip("ocnn.train", exc_type=ImportError)
    current = interface.config_defaults()
    assert {key: current[key] for key in pinned["config"] if key in current} == pinned["config"]
