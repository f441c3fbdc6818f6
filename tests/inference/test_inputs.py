"""The input types of `Predictor`, and the pixel range of images in memory."""

import io

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F

from detr_plugins import Predictor
from detr_plugins.errors import InputError

from ..support.oracle import COLOR_NAMES, make_oracle_predictor, make_test_image
from ..support.runs import CLASSES
from ..support.videos import encode_lossless_video, encode_timed_video
from .images import encode_png

RANGE_OF_RELEASE_0_1 = (0, 255 * 256)  # 16-bit values were divided by 256.


def make_image(min_value, max_value, seed=0):
    """Return uint8 blocks of 2×2 pixels, with both `min_value` and `max_value` among them."""
    blocks = np.random.default_rng(seed).integers(
        min_value, max_value + 1, (4, 5, 3), dtype=np.uint8
    )
    blocks[0, :2] = [[min_value], [max_value]]
    return blocks.repeat(2, 0).repeat(2, 1)


def to_tensor(array):
    return torch.from_numpy(array).permute(2, 0, 1)


@pytest.mark.parametrize("trained_range", [None, (0, 1), (0, 255), RANGE_OF_RELEASE_0_1])
def test_float_image_of_any_brightness_converts_to_expected_uint8(trained_range, monkeypatch):
    predictor = make_oracle_predictor(monkeypatch, metadata={"pixel_range": trained_range})
    for max_value in (2, 3, 7, 8, 30, 55, 63, 64, 128, 255):
        expected = make_image(max_value // 3, max_value, seed=max_value)
        for white in (1, 255):
            array = expected * (white / 255)
            for image in (array, array.astype(np.float32), to_tensor(array).half()):
                np.testing.assert_array_equal(predictor(image).image, expected)
            gray = PIL.Image.fromarray(array[..., 0].astype(np.float32))
            np.testing.assert_array_equal(predictor(gray).image[..., 0], expected[..., 0])
        np.testing.assert_array_equal(predictor(expected.astype(int)).image, expected)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize(("min_value", "max_value"), [(0, 255), (120, 255), (0, 40)])
def test_bicubic_overshoot_is_clipped(white, min_value, max_value, monkeypatch):
    source = np.where(make_image(0, 1), max_value, min_value)
    resized = F.interpolate(to_tensor(source)[None].float(), scale_factor=3, mode="bicubic")[0]
    assert resized.max() > max_value + 5
    expected = resized.clamp(0, 255).permute(1, 2, 0)
    actual = make_oracle_predictor(monkeypatch)(resized * (white / 255)).image
    np.testing.assert_allclose(actual, expected, atol=0.51)


@pytest.mark.parametrize(
    "image",
    [
        make_image(0, 1).astype(np.float32),
        make_image(0, 255) / 100,
        (make_image(0, 255) / 255 - 0.45) / 0.225,
        make_image(0, 255) / 127.5 - 1,
        make_image(0, 255) - 115.0,
        make_image(0, 255) * 16.0,
        make_image(0, 255) * np.uint16(16),
    ],
    ids=["binary", "amplified", "standardized", "signed", "centered", "12-bit float", "12-bit"],
)
def test_ambiguous_range_requires_pixel_range(image, monkeypatch):
    with pytest.raises(InputError, match="pixel_range"):
        make_oracle_predictor(monkeypatch)(image)
    black = float(image.min())
    white = float(image.max())
    actual = make_oracle_predictor(monkeypatch, pixel_range=(black, white))(image).image
    np.testing.assert_allclose(actual, 255 / (white - black) * (image - black), atol=0.51)


@pytest.mark.parametrize(("value", "expected"), [(0.0, 0), (1.0, 255), (255.0, 255), (True, 255)])
def test_constant_image_is_accepted(value, expected, monkeypatch):
    assert (make_oracle_predictor(monkeypatch)(np.full((8, 8, 3), value)).image == expected).all()


def test_training_range_applies_to_dark_arrays_and_not_to_unit_floats(monkeypatch):
    predictor = make_oracle_predictor(monkeypatch, metadata={"pixel_range": (0, 4080)})
    dark_image = make_image(0, 3)
    for image in (dark_image * np.uint16(16), dark_image * 16.0, dark_image / 255):
        np.testing.assert_array_equal(predictor(image).image, dark_image)


def test_pixel_range_applies_to_files_and_arrays_of_any_brightness(monkeypatch, tmp_path):
    predictor = make_oracle_predictor(monkeypatch, pixel_range=(0, 65535))
    for expected in (make_image(0, 2), make_image(0, 255)):
        array = expected * np.uint16(257)
        cv2.imwrite(str(tmp_path / "a.png"), array[..., ::-1])
        for image in (array, to_tensor(array), tmp_path / "a.png"):
            np.testing.assert_array_equal(predictor(image).image, expected)


def test_file_has_one_range_as_path_bytes_or_pil_image(monkeypatch, tmp_path):
    expected = make_image(0, 255)[..., 0]
    path = tmp_path / "a.png"
    cv2.imwrite(str(path), (expected * (4095 / 255)).round().astype(np.uint16))
    predictor = make_oracle_predictor(monkeypatch)
    for image in (path, path.read_bytes(), PIL.Image.open(path)):
        np.testing.assert_array_equal(predictor(image).image[..., 0], expected)


def test_paths_arrays_and_pil_images_give_equal_scores(untrained_weights, shapes):
    path = shapes / "val/00001.png"
    predictor = Predictor(untrained_weights, threshold=0, batch_size=2, precision="fp32")
    image = PIL.Image.open(path)
    expected = predictor(str(path))
    other_path = shapes / "val/00002.png"
    results = predictor([path, image, np.asarray(image), other_path, image.convert("RGBA")])
    del results[3]
    for result in results:
        np.testing.assert_allclose(result.scores, expected.scores, atol=1e-4)
    assert set(expected.names) <= set(CLASSES)
    assert np.array_equal(expected.image, image)
    assert expected.draw().size == image.size
    with pytest.raises(InputError, match="RGB values"):
        predictor(np.zeros((3, 9, 9)))


def test_3d_tensor_is_one_image_and_4d_tensor_is_a_batch(trained_model):
    weights, data_directory = trained_model
    predictor = Predictor(weights)
    expected = predictor(data_directory / "val/00001.png")
    pixels = to_tensor(expected.image)
    single_images = [pixels, (pixels / 255).requires_grad_(), pixels.permute(1, 2, 0)]
    results = [*map(predictor, single_images), *predictor(torch.stack([pixels] * 2))]
    assert len(results) == 5
    for result in results:
        assert np.array_equal(result.image, expected.image)
        assert np.array_equal(result.boxes, expected.boxes)


def test_every_input_type_gives_the_same_result(monkeypatch, tmp_path):
    predictor = make_oracle_predictor(monkeypatch)
    png = encode_png(make_test_image())
    path = tmp_path / "a.png"
    path.write_bytes(png)
    tensor = to_tensor(make_test_image())
    with path.open("rb") as file:
        inputs = [png, bytearray(png), memoryview(png), io.BytesIO(png), file, tensor]
        results = [*map(predictor, inputs), *predictor([png, io.BytesIO(png), tmp_path])]
    bgr = cv2.imread(str(path))
    results.append(predictor(bgr, bgr=True))
    results.append(predictor(cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA), bgr=True))
    bgr_predictor = Predictor("oracle", bgr=True)
    results += bgr_predictor([bgr, path, png, tensor, PIL.Image.open(path)])
    assert len(results) == 16
    for result in results:
        assert result.names == list(COLOR_NAMES)
        assert np.array_equal(result.image, make_test_image())
    assert predictor(bgr).names == list(reversed(COLOR_NAMES))


def test_invalid_input_raises_a_specific_error(monkeypatch, tmp_path):
    predictor = make_oracle_predictor(monkeypatch)
    (tmp_path / "a.txt").write_bytes(b"\x89 is not UTF-8")
    with (tmp_path / "a.txt").open(encoding="utf-8") as text_file:
        messages = {
            b"a.png": "image of 5 bytes",
            b"": "of 0 bytes",
            None: "is None",
            text_file: "'rb'",
            tmp_path: "No images in",
            7: "Expected",
        }
        for invalid_input, message in messages.items():
            with pytest.raises(InputError, match=message):
                predictor(invalid_input)


def test_video_is_rejected_as_a_video_and_not_as_a_damaged_image(
    trained_model, tmp_path, run_command
):
    weights, _ = trained_model
    video = encode_timed_video(tmp_path / "a.mp4", [0, 40])
    with pytest.raises(InputError, match="is a video"):
        Predictor(weights)(video)
    errors = run_command("explain", video, "--weights", weights, "--out", tmp_path, status=2)
    assert "is a video" in errors


def test_directory_gives_sorted_results_with_paths(monkeypatch, tmp_path, run_command):
    predictor = make_oracle_predictor(monkeypatch)
    (tmp_path / "nested").mkdir()
    for name in ("b.png", "a.png", "nested/c.png"):
        (tmp_path / name).write_bytes(encode_png(make_test_image()))
    run_command("predict", tmp_path, "--weights", "oracle", "--out", tmp_path)
    encode_lossless_video(tmp_path / "clip.avi", [make_test_image()])
    with pytest.warns(match="Skipped 4 paths"), pytest.warns(match="Left out 1 video"):
        results = predictor(str(tmp_path))
    expected = [str(tmp_path / name) for name in ("a.png", "b.png", "nested/c.png")]
    assert [result.path for result in results] == expected


def test_iterator_may_reuse_its_buffer(monkeypatch):
    def generate_frames():
        buffer = make_test_image()
        for left in range(12):
            buffer[:, :left] = 0
            yield buffer

    results = make_oracle_predictor(monkeypatch, batch_size=4)(generate_frames())
    assert [round(result.boxes[0, 0]) for result in results] == list(range(12))
