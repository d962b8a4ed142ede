"""The pages that MkDocs makes on the fly: the README as the front page, and the API reference."""

import importlib
import inspect
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", content=front_page()))
    (pages,) = (entry["API reference"] for entry in config.nav if "API reference" in entry)
    for page in pages:
        files.append(File.generated(config, page, content=reference(Path(page).stem)))
    return files


def front_page() -> str:
    """The README, with its links as seen from docs/. Those to other files become plain text."""

    def relink(link: re.Match[str]) -> str:
        target = link["target"]
        outside = not target.startswith(("docs/", "#")) and (ROOT / target).exists()
        return link["text"] if outside else link[0].replace("](docs/", "](")

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.sub(r"\[(?P<text>[^]]*)]\((?P<target>[^)]+)\)", relink, readme)


def reference(module_name: str) -> str:
    """A section for each name in the module's `__all__`.

    Each is looked up where it is defined, because a static reader takes `ocnn.nn.octree_pad` for
    the module of that name, which the function hides.
    """
    module = importlib.import_module(module_name)
    sections = [f"# {module_name}", inspect.getdoc(module) or ""]
    for name in module.__all__:
        value = getattr(module, name)
        home = getattr(value, "__module__", module_name)
        if inspect.ismodule(value) or name == "__version__":
            continue
        if callable(value) and (home.startswith("torch.") or value.__name__ != name):
            sections.append(f"## {name}\n\nAnother name for `{value.__name__}`.")
        else:
            sections.append(f"::: {home}.{name}")
    return "\n\n".join(sections)
