"""Files that are larger than memory, and files that adjoin: their tiles and their crops."""

from ocnn.train._survey.buckets import Buckets
from ocnn.train._survey.crops import LabelledCrops
from ocnn.train._survey.neighbours import Neighbours, share_with_threads
from ocnn.train._survey.survey import Factors, Site, Survey, Window
from ocnn.train._survey.tiled import Tiled
from ocnn.train._survey.validation import Scenes, choose_area
