"""The settings of a run: their schema, their checks, their file, and the processes they ask for.

Configs that 3.0.0 pickled name the class of each section as an attribute of this package.
"""

from ocnn.train._config.checks import check_config
from ocnn.train._config.file import config_from_dict, config_to_yaml, load_config
from ocnn.train._config.imports import describe_failure, imported, is_import_path, last_name
from ocnn.train._config.processes import (
    Processes,
    choose_device,
    find_processes,
    is_launched,
    join_for_training,
    join_processes,
)
from ocnn.train._config.schema import (
    CONFIG_VERSION,
    AugmentConfig,
    Config,
    DataConfig,
    ModelConfig,
    OctreeConfig,
    OptimizerConfig,
    TilesConfig,
    TrainConfig,
    choice_fault,
)
from ocnn.train._config.sharing import (
    is_stored_form,
    path_hider,
    shareable,
    shareable_name,
    with_paths_restored,
)
