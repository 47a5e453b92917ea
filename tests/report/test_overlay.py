import numpy as np
import pytest
from PIL import Image

from subcat_torch.report import overlay
from subcat_torch.report.overlay import generate_class_colors


def compute_tile_boxes(size, side):
    x, y = (grid.ravel() for grid in np.meshgrid(*(np.arange(0, n, side) for n in size)))
    return np.c_[x, y, np.minimum(side, size[0] - x), np.minimum(side, size[1] - y)]


@pytest.fixture
def draw_overlay(tmp_path):
    """A function that returns the image and the legend of an overlay on noise."""

    def write_and_read(size, boxes, predicted, classes):
        image = np.random.default_rng(0).integers(64, 192, (60, 90, 3), np.uint8)
        area_fractions = np.bincount(predicted, boxes[:, 2] * boxes[:, 3], len(classes)) / np.prod(
            size
        )
        path = tmp_path / "new" / "overlay.png"
        overlay.write_overlay(image, size, boxes, predicted, classes, area_fractions, path)
        assert list(path.parent.iterdir()) == [path]
        with Image.open(path) as output:
            assert output.format == "PNG" and 960 <= max(output.size) <= 1600
            pixels = np.asarray(output)
        width, height = overlay._compute_output_size(size, len(set(predicted)))
        return pixels[:height, :width], pixels[height:]

    return write_and_read


def match_color(pixels, color):
    return (pixels == color).all(-1)


def test_overlay_tints_a_tile_in_its_legend_color_and_preserves_its_texture(draw_overlay):
    size, predicted = (1001, 601), np.zeros(77, int)
    predicted[2 * 11 + 3] = 2
    image, legend = draw_overlay(
        size, compute_tile_boxes(size, 100), predicted, ["intact", "stain", "hole"]
    )
    intact, stain, hole = generate_class_colors(3)
    assert (
        match_color(legend, intact).any()
        and match_color(legend, hole).any()
        and not match_color(legend, stain).any()
    )

    rows, columns = np.nonzero(match_color(image, hole))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (201, 298, 301, 398)
    for top, color, opacity in (
        (210, hole, overlay.TINT_OPACITY),
        (410, intact, overlay.MAJORITY_TINT_OPACITY),
    ):
        inside = image[top : top + 80, 310:390].reshape(-1, 3)
        assert inside.mean(0) == pytest.approx(opacity * color + (1 - opacity) * 128, abs=6)
        assert inside.std(0).min() > 5


@pytest.mark.parametrize(
    ("size", "side"), [((20000, 64), 64), ((64, 20000), 64), ((8000, 6400), 16), ((90000, 16), 16)]
)
def test_overlay_draws_a_ring_around_a_small_rare_tile(draw_overlay, size, side):
    boxes = compute_tile_boxes(size, side)
    predicted = np.zeros(len(boxes), int)
    predicted[rare_tile := len(boxes) // 3] = 1
    image, _ = draw_overlay(size, boxes, predicted, ["intact", "hole"])
    marked = np.argwhere(match_color(image, generate_class_colors(2)[1]))[:, ::-1]
    center = (boxes[rare_tile, :2] + side / 2) / size * image.shape[1::-1]
    assert len(marked) > 200
    assert marked.mean(0) == pytest.approx(center, abs=2)


def test_overlay_enlarges_a_small_image(draw_overlay):
    image, legend = draw_overlay((30, 20), np.array([[0, 0, 30, 20]]), np.array([1]), ["a", "b"])
    assert image.shape == (640, 960, 3)
    assert match_color(legend, generate_class_colors(2)[1]).any()


def test_legend_lists_the_largest_of_200_classes(draw_overlay):
    size = (2100, 1000)
    predicted = np.minimum(np.arange(210), 199)
    _, legend = draw_overlay(
        size, compute_tile_boxes(size, 100), predicted, [f"class {n}" for n in range(200)]
    )
    listed = [
        n
        for n, color in enumerate(generate_class_colors(200))
        if match_color(legend, color).sum() > 300
    ]
    assert listed == [*range(overlay.MAX_LEGEND_ENTRIES - 1), 199]


def test_class_colors_are_distinct_and_depend_only_on_the_index():
    colors = generate_class_colors(200)
    assert (generate_class_colors(12) == colors[:12]).all()
    assert len(np.unique(colors, axis=0)) == 200
    distances = np.linalg.norm(colors[:12, None].astype(float) - colors[:12], axis=2)
    assert distances[np.triu_indices(12, 1)].min() > 60
    assert generate_class_colors(5000).shape == (5000, 3)


@pytest.mark.parametrize("has_system_fonts", [True, False])
def test_legend_renders_different_names_differently(draw_overlay, monkeypatch, has_system_fonts):
    if not has_system_fonts:
        monkeypatch.setattr(overlay, "FONT_FILES", ())
    names = ["木目", "布地", "صوف", "قطن", "ऊन", "कप", "a\udcff", "a\udcfe", "a\0b", "a\nb", ""]
    names += ["long " * 200 + end for end in "12"]
    box = np.array([[0, 0, 90, 6]])
    legends = {draw_overlay((90, 6), box, np.array([0]), [name])[1].tobytes() for name in names}
    assert len(legends) == len(names)
