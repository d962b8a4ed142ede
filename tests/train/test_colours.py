import numpy as np
import pytest

from ocnn.train._reports.drawing import class_colours


def test_the_usual_names_get_the_usual_colours_in_any_order_and_spelling():
    names = ["Buildings", "water", "low_vegetation", "High Vegetation", "ground", "non-ground"]
    colours = class_colours(names)
    assert colours[:4].argmax(1).tolist() == [0, 2, 1, 1]
    assert colours[2].sum() > colours[3].sum()
    assert colours[4, 0] > colours[4, 1] > colours[4, 2]
    assert np.ptp(colours[5]) == 0
    assert np.array_equal(class_colours(names[::-1])[-2::-1], colours[:-1])


def test_the_plainer_of_two_names_gets_their_colour():
    assert np.array_equal(
        class_colours(["other-ground", "terrain"])[1], class_colours(["ground"])[0]
    )


@pytest.mark.parametrize("count", [0, 4, 10, 18, 60])
def test_no_two_classes_share_a_colour(count):
    colours = class_colours(["building", "roof", *map(str, range(count))])
    assert len(np.unique(colours, axis=0)) == count + 3
