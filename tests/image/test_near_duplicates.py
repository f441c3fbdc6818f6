import io

import cv2
import numpy as np
import PIL.Image
import pytest

from detr_plugins.image.near_duplicates import are_near_duplicates, make_thumbnail, read_thumbnail

from ..support.near_duplicates import make_scene


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_jpeg_thumbnail_equals_that_of_the_oriented_image(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    content = io.BytesIO()
    scene = cv2.resize(make_scene(np.random.default_rng(0)), (513, 401))  # Not multiples of 8.
    PIL.Image.fromarray(scene).save(content, "JPEG", exif=exif)
    # OpenCV applies the orientation, and decodes at full size.
    expected = make_thumbnail(cv2.imdecode(np.frombuffer(content.getvalue(), np.uint8), 1))
    assert cv2.absdiff(read_thumbnail(content.getvalue()), expected).mean() < 1


@pytest.mark.parametrize("offset", [(60, 60, 60), (-70, 45, -60)], ids=["luma", "chroma"])
def test_an_added_object_makes_a_different_image(offset):
    rng = np.random.default_rng(0)
    for _ in range(20):
        background = make_scene(rng)
        frame = background.astype(int)
        x, y = rng.integers(10, 95, 2)
        frame[y : y + 14, x : x + 14] += offset
        frame = frame.clip(0, 255).astype(np.uint8)
        assert not are_near_duplicates(make_thumbnail(background), make_thumbnail(frame))


@pytest.mark.parametrize("level", [0, 90, 255])
def test_uniform_image_is_a_near_duplicate_of_nothing(level):
    uniform = make_thumbnail(np.full((60, 80, 3), level, np.uint8))
    scenes = [make_thumbnail(make_scene(np.random.default_rng(seed))) for seed in range(10)]
    assert not any(are_near_duplicates(uniform, other) for other in [uniform, *scenes])
