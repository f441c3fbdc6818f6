import cv2
import pytest

from .samples import make_smooth_image


@pytest.fixture(scope="module")
def jpeg_path(tmp_path_factory):
    """A 240×320 JPEG, for `make_data_info`."""
    path = tmp_path_factory.mktemp("transforms") / "image.jpg"
    cv2.imwrite(str(path), make_smooth_image(240, 320))
    return path
