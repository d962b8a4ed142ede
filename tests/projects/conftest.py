import sys

from tests.projects.raw_layouts import PROJECTS
from tests.train.conftest import one_thread  # noqa: F401

# The scripts import each other, as they can when they are run from their folder.
sys.path.append(str(PROJECTS))
