"""Value ranges: outliers, no-data, held-out images, and 8-bit images saved with more bits."""

import numpy as np
import pytest
import tifffile
from helpers import SMALL_CODEBOOK, build_network_options, generate_grain, save_image
from image_files import (
    GRAY,
    GRAY_12_BIT,
    RGB,
    compute_pixel_error,
    encode_png,
    encode_tiff,
    render_file,
)

from subcat_torch import TextureClassifier
from subcat_torch.data.decode import decode_image
from subcat_torch.data.errors import ValueRangeError
from subcat_torch.data.pixels import DecodedImage
from subcat_torch.data.render import render_image
from subcat_torch.data.value_range import PixelStatistics, choose_range, learn_ranges
from subcat_torch.pipeline.fit import FitDriver

GDAL_NODATA_TAG = 42113
FLOAT32_MIN = np.finfo(np.float32).min
HIGH_DEPTH_COPIES = {
    "times 16": lambda x: x * 16,
    "times 16 plus 5": lambda x: x * 16 + 5,
    "scaled and rounded": lambda x: (x * (4095 / 255)).round().astype(np.uint16),
    "scaled and truncated": lambda x: (x.astype(int) * 4095 // 255).astype(np.uint16),
    "bit replication": lambda x: x << 4 | x >> 4,
    "msb-aligned": lambda x: x << 8,
    "scaled and msb-aligned": lambda x: (x * (4095 / 255)).round().astype(np.uint16) << 4,
}
CONVERSIONS = {
    "uint16": lambda x: x.astype(np.uint16) * 16 + 5,
    "int16": lambda x: x.astype(np.int16) * 9 - 1000,
    "float32": lambda x: x / np.float32(255),
    "small float32": lambda x: x / np.float32(1e5),
}


def encode_marked_tiff(values, marker=None):
    tags = [] if marker is None else [(GDAL_NODATA_TAG, "s", 0, str(marker))]
    return encode_tiff(values, extratags=tags)


def measure_statistics(values):
    return PixelStatistics.from_image(decode_image(encode_marked_tiff(values)))


def overwrite_values(values, value, count):
    changed = values.copy()
    changed.flat[:count] = value
    return changed


def measure_ramp(low, high, dtype):
    return PixelStatistics.from_image(
        DecodedImage(np.linspace(low, high, 1000).astype(dtype).reshape(10, 100, 1))
    )


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (0, 255, "uint16", (0, 255)),
        (0, 256, "uint16", (0, 1023)),
        (7, 4095, "uint16", (0, 4095)),
        (0, 4096, "uint16", (0, 16383)),
        (0, 20000, "uint16", (0, 65535)),
        (0, 0.3, "float32", (0, 1)),
        (0, 3000, "float64", (0, 4095)),
        (0, 1.02, "float32", (0, 1.25)),  # neither mapped to 0 to 255, nor clipped
        (-1, 1, "float32", (-1, 1)),
        (0, 2**-20, "float32", (0, 2**-20)),
        (-1000, 3000, "int16", (-1024, 3072)),
        (0, 2**20, "uint32", (0, 2**20)),
    ],
)
def test_learned_range_covers_all_images_of_a_type(low, high, dtype, expected):
    dark, bright = measure_ramp(0, high / 10, dtype), measure_ramp(low, high, dtype)
    learned_ranges = learn_ranges(
        [dark, bright, measure_ramp(0, 255, "uint8"), measure_ramp(0, 9, "int8")]
    )
    assert (
        choose_range(dark, None, learned_ranges)
        == choose_range(bright, None, learned_ranges)
        == expected
    )


@pytest.mark.parametrize(("marker", "count"), [(-9999, 500), (-3.4e38, 1), (20, 1)])
def test_learned_range_ignores_float_markers(marker, count):
    values = (GRAY / 255).astype(np.float32)
    values.flat[:count] = marker
    assert compute_pixel_error(encode_tiff(values), GRAY)[..., 0].flat[count:].max() < 0.01


def test_learned_range_covers_finite_values_tightly():
    rng = np.random.default_rng(0)
    for _ in range(300):
        low, high = sorted(rng.choice([-1, 1, 1], 2) * 10 ** rng.uniform(-9, 9, 2))
        statistics = measure_ramp(low, high, "float32")
        black, white = choose_range(statistics, None, learn_ranges([statistics]))
        assert black <= statistics.minimum <= statistics.maximum <= white
        assert max(abs(low), abs(high)) >= (white - black) / 16


def test_choose_range_allows_headroom_and_rejects_another_scale():
    learned_ranges = {"uint16": (0, 1023)}
    brighter = DecodedImage(GRAY_12_BIT[..., None] // 3)
    limits = choose_range(PixelStatistics.from_image(brighter), None, learned_ranges)
    assert render_image(brighter, limits, None).max() == pytest.approx(4 / 3, abs=0.01)
    hot = np.full((100, 100, 1), 500, np.uint16)
    hot[3, 4] = 65535
    assert choose_range(PixelStatistics.from_image(DecodedImage(hot)), None, learned_ranges) == (
        0,
        1023,
    )
    with pytest.raises(ValueRangeError, match="far outside the range 0 to 1023"):
        choose_range(measure_ramp(0, 60000, "uint16"), None, learned_ranges)


def test_choose_range_requires_unambiguous_unseen_type():
    assert choose_range(measure_ramp(0, 60000, "uint16"), None, {}) == (0, 65535)
    assert choose_range(measure_ramp(0, 0.8, "float32"), None, {}) == (0, 1)
    assert choose_range(measure_ramp(0, 0.01, "float32"), None, {}) == (0, 1)
    with pytest.raises(ValueRangeError, match="set range to the value of white"):
        choose_range(measure_ramp(0, 4000, "uint16"), None, {})


@pytest.mark.parametrize("name", CONVERSIONS)
def test_single_image_does_not_change_range(name):
    first, *others = (CONVERSIONS[name](generate_grain(0, seed)) for seed in range(10))
    is_float, other_statistics = first.dtype.kind == "f", list(map(measure_statistics, others))
    limits = np.finfo(first.dtype) if is_float else np.iinfo(first.dtype)
    sample_type = "float" if is_float else name
    statistics = [measure_statistics(first), *other_statistics]
    expected = learn_ranges(statistics)[sample_type]
    values = [limits.min, limits.max, 0, *([np.nan, np.inf, -9999, 50] if is_float else [])]
    for value in values:
        faulty_pixel = measure_statistics(overwrite_values(first, value, 1))
        assert learn_ranges([faulty_pixel, *other_statistics])[sample_type] == expected, value
    added = [overwrite_values(first, v, n) for v in values for n in (first.size // 2, first.size)]
    for image in [*added, first * first.dtype.type(15), (first / 50).astype(first.dtype)]:
        assert learn_ranges([*statistics, measure_statistics(image)])[sample_type] == expected


def test_hot_pixel_in_every_image_does_not_change_range():
    images = [
        overwrite_values(CONVERSIONS["uint16"](generate_grain(0, s)), 65535, 1) for s in range(6)
    ]
    assert learn_ranges(map(measure_statistics, images)) == {"uint16": (0, 4095)}


def test_training_image_on_another_scale_gets_separate_range():
    statistics = [measure_statistics(generate_grain(0, seed) * np.uint16(16)) for seed in range(6)]
    outlier = measure_statistics(generate_grain(0, 6) * np.uint16(257))
    ranges = learn_ranges([*statistics, outlier])
    assert choose_range(statistics[0], None, ranges) == (0, 4095)
    assert choose_range(outlier, None, ranges) == (0, 65535)
    with pytest.raises(ValueRangeError, match="far outside"):
        choose_range(outlier, None, learn_ranges(statistics))


@pytest.mark.parametrize(
    ("name", "value", "marker"),
    [
        ("float32", -9999, -9999),
        ("float32", -9999, None),
        ("float32", -1, -1),
        ("float32", np.nan, "nan"),
        ("float32", np.nan, None),
        ("float32", -np.inf, None),
        ("float32", FLOAT32_MIN, "-3.4028234663852886e+38"),
        ("float32", FLOAT32_MIN, None),
        ("int16", -32768, None),
        ("uint16", 65535, 65535),
        ("uint16", 0, 0),
    ],
)
def test_decode_fills_no_data_with_median(name, value, marker):
    image = CONVERSIONS[name](GRAY)
    count = image.size // 2 + 1
    expected = overwrite_values(image, np.median(image.flat[count:]), count)
    actual = decode_image(encode_marked_tiff(overwrite_values(image, value, count), marker)).values
    np.testing.assert_array_equal(actual[..., 0], expected)
    assert not decode_image(encode_marked_tiff(np.full_like(image, value), marker)).values.any()


def test_decode_keeps_valid_values_that_resemble_markers():
    depths = np.arange(-999, 1).reshape(20, 50).astype(np.int16)
    np.testing.assert_array_equal(decode_image(encode_marked_tiff(depths)).values[..., 0], depths)
    red = np.full((8, 8, 3), (200, 0, 0), np.uint8)
    np.testing.assert_array_equal(decode_image(encode_marked_tiff(red, 0)).values, red)


@pytest.mark.parametrize("name", HIGH_DEPTH_COPIES)
@pytest.mark.parametrize("max_pixels", [None, 1000])
@pytest.mark.parametrize("image", [RGB, GRAY, GRAY // 5], ids=["rgb", "gray", "dark"])
def test_high_depth_copy_has_pixels_of_original(name, max_pixels, image):
    actual = render_file(
        encode_png(HIGH_DEPTH_COPIES[name](image.astype(np.uint16))), max_pixels=max_pixels
    )
    np.testing.assert_array_equal(
        actual, render_file(encode_png(image), max_pixels=max_pixels), strict=True
    )


def test_12_bit_image_keeps_its_precision():
    image = np.tile(GRAY.astype(np.uint16) * 16, (3, 3))
    image[1, 1] += 1  # not among the probed pixels
    np.testing.assert_allclose(render_file(encode_png(image))[..., 0], image / 4095, atol=1e-6)


@pytest.mark.parametrize("features", ["lbp", "ifv"])
def test_12_bit_dataset_gets_probabilities_of_original(tmp_path, features):
    def fit_and_predict(directory, convert):
        images = [convert(generate_grain(index % 2, index)) for index in range(16)]
        paths = [save_image(directory / f"{i}.png", image) for i, image in enumerate(images)]
        model = TextureClassifier(features=features, codebook=SMALL_CODEBOOK)
        model.fit(paths[:12], [0, 1] * 6)
        return model.predict_proba(paths[12:])

    actual = fit_and_predict(tmp_path / "copy", lambda image: image * np.uint16(16))
    np.testing.assert_array_equal(actual, fit_and_predict(tmp_path / "original", np.asarray))


def test_fit_accepts_no_data_and_saturated_tiles(tmp_path):
    paths = [tmp_path / f"{index}.tif" for index in range(13)]
    images = [CONVERSIONS["float32"](generate_grain(index % 2, index)) for index in range(10)]
    images += [np.full((48, 48), value, "f4") for value in (FLOAT32_MIN, np.nan, 65535)]
    for path, image in zip(paths, images, strict=True):
        tifffile.imwrite(path, image)
    model = TextureClassifier(features="lbp").fit(paths, [index % 2 for index in range(13)])
    assert model.model_.ranges == {"float": (0, 1)}
    assert model.predict(paths).tolist()[:10] == [0, 1] * 5


def test_held_out_images_do_not_affect_range(subcat, resnet_weights, monkeypatch):
    for directory, gain in ("train", 3), ("test", 15):
        for index in range(12):
            image = generate_grain(index % 2, 100 * gain + index) * np.uint16(gain)
            save_image(f"dataset/{directory}/{index % 2}/{index}.png", image)
    ranges, fit_model = [], FitDriver.fit_model

    def record_ranges(driver, index, vectors=None, training=None, *arguments, **options):
        ranges.append({image.range for image in (training or driver.training_sets[index]).images})
        return fit_model(driver, index, vectors, training, *arguments, **options)

    monkeypatch.setattr(FitDriver, "fit_model", record_ranges)
    subcat("fit", "dataset", "-o", "model", *build_network_options(resnet_weights))

    assert ranges == [{(0, 1023)}, {(0, 4095)}]
