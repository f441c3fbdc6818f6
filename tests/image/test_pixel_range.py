"""Images of any bit depth, with or without alpha, convert to the expected 8-bit pixels."""

import cv2
import numpy as np
import PIL.Image
import pytest

from detr_plugins.image.decode import probe_image, read_image
from detr_plugins.image.pixel_range import convert_to_uint8
from detr_plugins.inference.predictor import Predictor

from ..support.runs import ROOT, build_runner, copy_dataset, make_run_config

RGB = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)
ENCODINGS = [
    ("png", np.uint16, 4095),
    ("png", np.uint16, 65535),
    ("tif", np.uint16, 1023),
    ("tif", np.float32, 1),
    ("tif", np.float32, 255),
    ("tif", np.int32, 4095),
]


@pytest.mark.parametrize("is_grayscale", [False, True])
@pytest.mark.parametrize(("suffix", "dtype", "white"), ENCODINGS)
def test_high_bit_depth_files_and_arrays_match_8_bit(suffix, dtype, white, is_grayscale, tmp_path):
    expected = RGB[..., :1].repeat(3, 2) if is_grayscale else RGB
    samples = (expected * (white / 255)).astype(dtype)
    path = tmp_path / f"a.{suffix}"
    uncompressed = [cv2.IMWRITE_TIFF_COMPRESSION, 1]  # Older OpenCV compresses floats lossily.
    cv2.imwrite(str(path), samples[..., 0] if is_grayscale else samples[..., ::-1], uncompressed)
    assert abs(read_image(path)[..., ::-1].astype(int) - expected).max() <= 1
    assert abs(convert_to_uint8(samples).astype(int) - expected).max() <= 1
    assert probe_image(path).pixel_range == (0, white)


@pytest.mark.slow
def test_training_pixel_range_applies_to_validation_and_prediction(shapes, tmp_path):
    data = copy_dataset(shapes, tmp_path / "data")
    for path in [*data.glob("train/*.png"), *data.glob("val/*.png")]:
        gain = 3 if path.name == "00001.png" else 16
        cv2.imwrite(str(path), cv2.imread(str(path)).astype(np.uint16) * gain)
    runner = build_runner(make_run_config("detr_r50", data, tmp_path / "run"))
    runner.train()
    actual = Predictor(tmp_path / "run/best.pth").read_bgr(data / "val/00001.png")
    expected = cv2.imread(str(shapes / "val/00001.png")) * (3 / 16)
    assert abs(actual - expected).max() <= 1
    assert runner.val_dataloader.dataset[0]["inputs"].max() <= 255 * 3 / 16 + 1


def test_checkpoint_of_first_release_divides_uint16_by_256():
    predictor = Predictor(ROOT / "tests/released/0.1.0/best.pth")
    assert predictor.read_bgr(np.full((9, 9), 3840, np.uint16)).max() == 15


@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_background_contrasts_with_foreground(mode, foreground, background, tmp_path):
    pixels = np.full((8, 8, 4), foreground, np.uint8)
    pixels[:4, :, 3] = 255
    pixels[4:, :, 3] = 0
    image = PIL.Image.fromarray(pixels)
    if mode == "P":
        image = PIL.Image.fromarray(pixels[..., 3] // 255, "P")
        image.putpalette([foreground] * 6)
        image.info["transparency"] = 0
    image.convert(mode).save(tmp_path / "a.png")
    red_column = read_image(tmp_path / "a.png")[:, 0, 2]
    assert red_column.tolist() == [foreground] * 4 + [background] * 4
