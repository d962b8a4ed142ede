"""What a data set holds, what is suspicious in it, and a config that suits it."""

from ocnn.train._inspection.inspection import Inspection, check_is_new, inspect_data
