"""Writing to a full disk."""

import sys
from contextlib import suppress
from fractions import Fraction

import numpy as np
import PIL.Image
import pytest
import torch

from detr_plugins.checkpoints import serialization
from detr_plugins.errors import InputError
from detr_plugins.inference.videos import Frame, open_video_writer
from detr_plugins.outputs import OutputType, atomic_write

from .support.dependencies import require_library
from .support.runs import read_directory_files


def redirect_to_full_device(path):
    """Link the temporary file of `path` to /dev/full, where every write fails with ENOSPC."""
    with suppress(InterruptedError), atomic_write(path, OutputType.CACHE) as temporary_path:
        raise InterruptedError
    temporary_path.symlink_to("/dev/full")
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_raises_input_error_and_keeps_existing_file(tmp_path):
    require_library("av")
    path = tmp_path / "w.pth"
    meta = {"detr_plugins": {"format_version": 1}}
    serialization.save_checkpoint({"meta": meta}, path)
    expected = read_directory_files(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    with pytest.raises(InputError, match="disk is full"):
        content = {"meta": meta, "state_dict": {"a": torch.zeros(10**6)}}
        serialization.save_checkpoint(content, redirect_to_full_device(path))
    with (
        pytest.raises(InputError, match="disk is full"),
        open_video_writer(redirect_to_full_device(tmp_path / "a.mp4")) as write,
    ):
        write(Frame(pixels, Fraction(0), Fraction(1)))
    with (
        pytest.raises(InputError, match="disk is full"),
        atomic_write(redirect_to_full_device(tmp_path / "a.jpg"), OutputType.IMAGE) as image_path,
    ):
        PIL.Image.fromarray(pixels).save(image_path, "JPEG")
    assert read_directory_files(tmp_path) == expected
