"""What the plans and the previews show, and where their titles and legends go."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

from ocnn.train._reports import save_error_map, save_preview
from ocnn.train._reports.drawing import add_legend, add_title, class_colours, picture, shortened
from ocnn.train._reports.maps import below_ceiling, fit_grid, highest_rows
from tests.train.support import ORIGIN, scene

NAMES = ["ceiling", "floor", "wall", "table"]


def room():
    """A room of 8 x 6 x 3 with a table, and each point's position in NAMES."""
    rng = np.random.default_rng(0)
    boxes = [
        (0, [0, 0, 3], [8, 6, 3.01], 4000),
        (1, [0, 0, 0], [8, 6, 0.01], 4000),
        *((2, [x, 0, 0], [x + 0.01, 6, 3], 1500) for x in (0, 8)),
        *((2, [0, y, 0], [8, y + 0.01, 3], 2000) for y in (0, 6)),
        (3, [3, 2, 0.7], [5, 4, 0.71], 400),
    ]
    xyz = np.vstack([rng.uniform(low, high, (count, 3)) for _, low, high, count in boxes])
    return xyz + ORIGIN, np.concatenate([np.full(count, label) for label, *_, count in boxes])


def pixels_of_each_class(path):
    pixels = imread(path)[..., :3].reshape(-1, 3)
    return [int((abs(pixels - colour).max(1) < 0.01).sum()) for colour in class_colours(NAMES)[:-1]]


def test_a_room_is_drawn_without_its_ceiling_in_the_colours_of_the_legend(tmp_path):
    xyz, labels = map(torch.from_numpy, room())
    save_preview(tmp_path / "view.png", xyz, {"truth": labels}, NAMES)
    save_error_map(tmp_path / "map.png", "room", xyz, labels, labels, NAMES)
    for name in ("view.png", "map.png"):
        ceiling, floor, _, table = pixels_of_each_class(tmp_path / name)
        # A swatch of the legend has about 500 pixels.
        assert ceiling < 20
        assert floor > 5 * table > 5 * 1500


def test_nothing_is_cut_off_a_scene_without_a_ceiling():
    rng = np.random.default_rng(0)
    field = rng.uniform(0, [50, 50, 0.1], (20_000, 3))
    forest = field.copy()
    forest[::2, 2] += rng.uniform(12, 20, 10_000) + 3 * np.sin(forest[::2, 0])
    hall = field + [0, 0, 8] * (abs(field[:, :2] - 25) < 22).all(1, keepdims=True)
    open_room = room()[0][4000:]
    for xyz in (field, forest, hall, open_room, scene(0)[0], np.zeros((1, 3)), field * [1, 1, 0]):
        assert below_ceiling(xyz).all()


def test_a_plan_has_each_point_at_its_coordinates_and_shows_the_highest():
    xyz = np.random.default_rng(0).uniform(0, [40, 10, 5], (3000, 3)) + ORIGIN
    xyz[0, 0] += 1e5
    grid = fit_grid(xyz[:, :2])
    cells = grid.cells(xyz[:, :2])
    counts = np.histogram2d(xyz[1:, 1], xyz[1:, 0], grid.shape)[0]
    assert np.array_equal(np.bincount(cells[1:], minlength=grid.size), counts.ravel())
    highest = highest_rows(cells, xyz[:, 2], grid.size)
    assert (xyz[highest[cells], 2] >= xyz[:, 2]).all()
    assert np.array_equal(cells[highest[cells]], cells)


def test_the_cells_of_a_plan_are_filled_up_to_its_edges_however_many_points_the_walls_take():
    xy = room()[0][4000:, :2]
    grid = fit_grid(xy)
    counts = np.bincount(grid.cells(xy), minlength=grid.size).reshape(grid.shape)
    assert (counts == 0).mean() < 0.02
    assert min(counts[-1].sum() / counts[0].sum(), counts[:, -1].sum() / counts[:, 0].sum()) > 0.8
    assert min(grid.shape) > 15


@pytest.mark.parametrize("count", [1, 4, 7, 14])
def test_a_legend_reads_row_by_row_and_neither_it_nor_the_title_touches_a_panel(count):
    figure, names = Figure((6, 4)), [f"_class {index}" for index in range(count)]
    axes = figure.subplots()
    axes.set(title="truth", aspect=0.2)
    add_legend(figure, names, range(count))
    add_title(figure, "scan.laz")
    figure.draw_without_rendering()
    (legend,), panel = figure.legends, axes.get_tightbbox()
    boxes = {text.get_text(): text.get_window_extent() for text in legend.get_texts()}
    assert sorted(boxes, key=lambda name: (-round(boxes[name].y0), boxes[name].x0)) == names
    assert legend.get_window_extent().y1 < panel.y0
    assert panel.y1 < figure.texts[0].get_window_extent().y0


def test_long_names_that_differ_at_the_end_stay_apart():
    first, second = (shortened(f"vegetation between the two runways, {x}") for x in ("low", "high"))
    assert first != second
    assert len(first) == 32


def test_letters_that_the_usual_font_lacks_come_from_an_installed_one(
    tmp_path, monkeypatch, caplog
):
    def drawn(fonts):
        monkeypatch.setattr("ocnn.train._reports.drawing._FURTHER_FONTS", fonts)
        with picture(tmp_path / "a.png", 1, 1) as figure:
            # Matplotlib comes with STIX, which has this letter.
            figure.text(0, 0, "\N{MATHEMATICAL SCRIPT CAPITAL A}")
        return (tmp_path / "a.png").read_bytes()

    assert drawn([]) == drawn(["Not Installed"]) != drawn(["STIXGeneral"])
    assert not caplog.records
