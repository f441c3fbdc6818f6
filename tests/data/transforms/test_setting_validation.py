"""Settings of transforms that cannot take effect are rejected."""

import pytest
from mmdet.registry import TRANSFORMS

from detr_plugins.data.transforms.augmentations import TorchvisionTransform, resizing_collate
from detr_plugins.data.transforms.lazy_pipeline import LazyPipeline
from detr_plugins.errors import InputError

BUILDERS = [TRANSFORMS.build, lambda config: LazyPipeline([config])]


@pytest.fixture(autouse=True)
def _set_default_scope():
    with TRANSFORMS.switch_scope_and_registry("mmdet"):
        yield


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(
    "settings", [{"backend_args": {"backend": "petrel"}}, {"imdecode_backend": "turbojpeg"}]
)
def test_image_loader_rejects_other_backends(build, settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))}=.* is not supported"):
        build({"type": "LoadLabelledImage", **settings})


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(
    "settings",
    [
        {"backend_args": None, "imdecode_backend": "cv2"},
        {"backend_args": {"backend": "local"}, "imdecode_backend": "pillow"},
    ],
)
def test_image_loader_accepts_mmdet_defaults(build, settings, jpeg_path):
    results = build({"type": "LoadLabelledImage", **settings})({"img_path": str(jpeg_path)})
    assert results["img"].shape == (240, 320, 3)


@pytest.mark.parametrize("name", ["RandomZoomout", "functional"])
def test_unknown_torchvision_transform_is_rejected(name):
    with pytest.raises(InputError, match=f"name='{name}' is not a transform"):
        TorchvisionTransform(name)


def test_unknown_batch_interpolation_is_rejected():
    with pytest.raises(InputError, match=r"one of \['nearest', 'bilinear'\], not 'cubic'"):
        resizing_collate([], interpolation="cubic")
