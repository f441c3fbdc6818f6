"""Metadata is migrated and validated on reading."""

import pytest

from detr_plugins.checkpoints.checkpoint_metadata import CheckpointMetadata, parse_metadata
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.errors import InputError

from ..support.runs import ROOT

RELEASED_DIRECTORY = ROOT / "tests/released"


def parse_fields(**fields):
    return parse_metadata({"detr_plugins": fields})


def test_stored_fields_survive_a_round_trip():
    metadata = CheckpointMetadata(
        model={"type": "SetPredictionDetector"},
        preparation=[{"type": "Resize", "scale": (64, 64)}],
        based_on="detr_r50",
        augmentation=[{"type": "RandomFlip"}],
        replaced_preparation=[],
        trained_on="a b",
        threshold=0.25,
        nms=1,
        options={"recipe.epochs": 2},
    )
    assert parse_fields(**metadata.to_dict()) == metadata


def test_earlier_releases_are_migrated():
    metadata_0_1 = read_checkpoint(RELEASED_DIRECTORY / "0.1.0/best.pth").metadata
    assert metadata_0_1.dataset.pixel_range == (0, 65280)
    metadata_0_2 = read_checkpoint(RELEASED_DIRECTORY / "0.2.0/families/dfine_s.pth").metadata
    assert metadata_0_2.dataset.pixel_range is None
    assert metadata_0_2.replaced_preparation == [
        {"type": "Resize", "scale": (96, 96), "keep_ratio": True}
    ]
    assert metadata_0_2.model["neck"]["by_rows"] is False


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"threshold": "0.5"}, "threshold cannot be a str"),
        ({"options": [1]}, "options cannot be a list"),
        ({"model": {"type": "SetPredictionDetector", "test_cfg": {"max_per_img": 10**6}}}, "limit"),
    ],
)
def test_invalid_field_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        parse_fields(**fields)


def test_values_that_could_run_code_are_dropped_or_rejected_on_use():
    metadata = parse_fields(
        based_on="/tmp/untrusted",
        options={"model.type": "os.system", "recipe.size": 64},
        preparation=[{"type": "os.system"}],
    )
    assert metadata.based_on is None
    assert metadata.options == {"recipe.size": 64}
    metadata.check_allowlist("w.pth", "model", "augmentation")
    with pytest.raises(InputError, match=r"w\.pth describes .*os\.system"):
        metadata.check_allowlist("w.pth", "preparation")
