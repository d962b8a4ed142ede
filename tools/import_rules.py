"""A contract for import-linter: no package reaches into another package's private files."""

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class PrivateFiles(Contract):
    """Holds every import to two rules.

    1. A private file `a._x` is imported only from inside the package `a`.
    2. A file inside a private folder `a._x` is imported only from inside that folder, or by a file
       directly in `a`. Everyone else takes what the folder's `__init__` offers.
    """

    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        folders = {module.rpartition(".")[0] for module in graph.modules}
        found = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not _is_allowed(importer, imported, folders)
        ]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["imports"]:
            output.print_error(line)


def _is_allowed(importer: str, imported: str, folders: set[str]) -> bool:
    source = importer.split(".") if importer in folders else importer.split(".")[:-1]
    *parents, name = imported.split(".")
    is_private_file = name.startswith("_") and imported not in folders
    if is_private_file and source[: len(parents)] != parents:
        return False
    return all(
        source == parents[:depth] or source[: depth + 1] == parents[: depth + 1]
        for depth, folder in enumerate(parents)
        if folder.startswith("_")
    )
