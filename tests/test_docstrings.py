"""Everything public has a docstring that names its parameters, and the examples in them run."""

import contextlib
import dataclasses
import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import ocnn

PACKAGES = (
    *("octree", "nn", "nn.kernels", "nn.kernels.autotuner", "modules", "models"),
    *("io", "dataset", "utils", "train", "tuning"),
    *("spconv", "spconv.functional", "spconv.utils"),
)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith(("ocnn.", __name__))


def exported(module):
    """The classes and functions in `__all__`, except other names for those of PyTorch."""
    values = (getattr(module, name) for name in getattr(module, "__all__", ()))
    return [value for value in dict.fromkeys(filter(callable, values)) if is_ours(value)]


def public_modules():
    root = Path(ocnn.__file__).parents[1]
    for file in sorted((root / "ocnn").rglob("*.py")):
        parts = [p for p in file.relative_to(root).with_suffix("").parts if p != "__init__"]
        if not any(part.startswith("_") for part in parts):
            # `ocnn.train` cannot be imported without its extra.
            with contextlib.suppress(ImportError if "train" in parts else ()):
                yield importlib.import_module(".".join(parts))


def examples():
    """Also looks in what a public module exports from a private one, and in its base classes."""
    places = []
    for module in public_modules():
        places.append(module)
        for value in exported(module):
            places += filter(is_ours, getattr(value, "__mro__", [value]))
    found = {}
    for place in dict.fromkeys(places):
        name = place.__name__ if inspect.ismodule(place) else f"{place.__module__}.{place.__name__}"
        tests = doctest.DocTestFinder().find(place, name, globs={})
        found |= {test.name: test for test in tests if test.examples}
    assert found
    return found


EXAMPLES = examples()


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, report = EXAMPLES[name], []
    example.globs = {"__name__": "__main__", "torch": torch, "ocnn": ocnn}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    assert not result.failed, "".join(report)


def section(docstring, title):
    """The indented lines under a heading such as `Args:`, or an empty string."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)+)", f"{inspect.cleandoc(docstring)}\n", re.M)
    return found[1] if found else ""


def gaps(name, docstring, function, titles=("Args",)):
    """Yields what the docstring lacks. `function` has its parameters, and is None without any."""
    if not docstring:
        yield f"{name} has no docstring"
    elif function is not None:
        entries = "".join(section(docstring, title) for title in titles)
        described = re.findall(r"^ {4}\**(\w+)(?: \(.*?\))?:\s+\S", entries, re.M)
        parameters = inspect.signature(function).parameters
        if missing := [p for p in parameters if p not in (*described, "self", "cls")]:
            yield f"{name} lacks under Args: {', '.join(missing)}"


def gaps_in_class(cls):
    ours = list(filter(is_ours, cls.__mro__))
    foreign = [base for base in cls.__mro__ if base not in ours]
    has_constructor = any("__init__" in vars(base) for base in ours)
    if re.search(r"For\sthe\s(other\s+)?arguments, see `|` on \w+ ax[ei]s", cls.__doc__ or ""):
        has_constructor = False  # It names the class whose docstring has them.
    titles = ("Args", "Attributes") if dataclasses.is_dataclass(cls) else ("Args",)
    yield from gaps(cls.__name__, cls.__doc__, cls.__init__ if has_constructor else None, titles)

    names = {name for base in ours for name in vars(base) if name[0] != "_" or name == "__call__"}
    for name in sorted(names):
        if name == "forward":
            if section(cls.__doc__ or "", "Shape"):
                continue
        elif any(name in vars(base) for base in foreign):
            continue  # PyTorch or Lightning documents its own hooks, such as `extra_repr`.
        member = getattr(cls, name)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if is_method or isinstance(member, property):
            # An override may rely on the docstring of the method that it replaces.
            docstrings = (getattr(base, name).__doc__ for base in ours if name in vars(base))
            docstring = next(filter(None, docstrings), None)
            yield from gaps(f"{cls.__name__}.{name}", docstring, member if is_method else None)


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_callable_describes_its_parameters(package):
    if package == "train":
        pytest.importorskip("ocnn.train", exc_type=ImportError)
    values = exported(importlib.import_module(f"ocnn.{package}"))
    assert values
    missing = []
    for value in values:
        is_class = inspect.isclass(value)
        missing += gaps_in_class(value) if is_class else gaps(value.__name__, value.__doc__, value)
    if missing:
        pytest.fail("\n".join([f"In ocnn.{package}:", *missing]), pytrace=False)


def test_every_name_of_minkowski_has_a_docstring():
    """Its parameters are another library's, and are not listed again."""
    modules = ocnn.minkowski, ocnn.minkowski.utils, ocnn.minkowski.resnet_block
    values = [value for module in modules for value in exported(module)]
    assert values and not [value for value in values if not value.__doc__]


def test_the_check_finds_each_kind_of_gap():
    class Layer(torch.nn.Module):
        """A layer.

        Args:
            width: The first line, and
                depth: a second one that only looks like an entry.

        Returns:
            depth: An entry of another section.
        """

        def __init__(self, width, depth): ...

        def forward(self, data): ...

        def extra_repr(self): ...

        @classmethod
        def like(cls, other, **options):
            """Mentions `other` outside of the section.

            Args:
                **options: Passed on.
            """

    assert list(gaps_in_class(Layer)) == [
        "Layer lacks under Args: depth",
        "Layer.forward has no docstring",
        "Layer.like lacks under Args: other",
    ]
