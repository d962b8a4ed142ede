"""The other process: imports ocnn from a folder and answers questions through a pipe."""

import pickle
import sys
from multiprocessing.connection import Connection

from tools.compare_with_2x import signatures, vision


def serve(folder: str, pipe: Connection) -> None:
    """Sends the version and the signatures, then an observation for each case title received."""
    sys.path.insert(0, folder)
    sys.modules.update(vision.missing_modules())
    import ocnn
    from tools.compare_with_2x.cases import all_cases
    from tools.compare_with_2x.observe import observe

    pipe.send(ocnn.__version__)
    pipe.send({path: signatures.signature_at(path) for path in signatures.public_paths()})
    cases = {case.title: case for case in all_cases()}
    while (title := pipe.recv()) is not None:
        # Plain pickles: `send` would share each tensor's memory through a descriptor of its own.
        try:
            pipe.send_bytes(pickle.dumps(observe(cases[title])))
        except Exception as error:
            pipe.send_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
