"""No entry point evaluates a model on the images that it trained on."""

import json
import shutil

import pytest
from mmdet.registry import DATASETS
from mmengine.registry import init_default_scope

import detr_plugins
from detr_plugins.data.splits import DataFolder, load_coco_file
from detr_plugins.data.writing import write_data
from detr_plugins.errors import InputError
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.measurement import measure_entry
from detr_plugins.leaderboard.protocol import select_common_ground_truth

from ..support.runs import (
    build_job,
    build_runner,
    copy_dataset,
    make_run_config,
    read_logged_values,
    resolve_training,
)


@pytest.fixture(scope="module")
def unsplit_run(shapes, tmp_path_factory):
    """The data and work directories of a run on 6 of one file's 8 images.

    The file is reformatted after training, which changes its bytes.
    """
    directory = tmp_path_factory.mktemp("unsplit")
    data = directory / "data"
    work_dir = directory / "run"
    shutil.copytree(shapes / "train", data / "images")
    content = json.loads((shapes / "annotations/instances_train.json").read_text())
    (data / "all.json").write_text(json.dumps(content))
    init_default_scope("mmdet")
    build_job(make_run_config("detr_r50", data, work_dir, precision="fp32")).train()
    (data / "all.json").write_text(json.dumps(content, indent=2))
    return data, work_dir


def test_training_images_are_excluded_from_evaluation(unsplit_run, tmp_path):
    data, work_dir = unsplit_run
    weights = work_dir / "best.pth"
    job = build_job(make_run_config("detr_r50", data, tmp_path, load_from=str(weights)))
    assert len(job.test_loop.dataloader.dataset) == 2
    metrics = detr_plugins.evaluate(weights, data)
    assert metrics["images"] == 2
    assert metrics["training_images_left_out"] == 6
    assert [metrics["AP"]] == pytest.approx(read_logged_values(work_dir, "coco/bbox_mAP"))

    annotations = load_coco_file(data / "all.json")
    entries = [Entry("trained", str(weights)), Entry("missing", "missing.pth")]
    _, training_hashes, _ = select_common_ground_truth(entries, annotations)
    assert training_hashes == DataFolder(data).source("train").load().get_content_hashes()
    memorized_records = [
        record | {"score": 1}
        for record in json.loads((data / "all.json").read_text())["annotations"]
        if annotations.images[record["image_id"] - 1].content_hash in training_hashes
    ]
    (tmp_path / "p.json").write_text(json.dumps(memorized_records))
    entry = Entry("memorized", predictions=str(tmp_path / "p.json"))
    assert measure_entry(entry, annotations, "fp32", training_hashes)["AP"] == 0


def test_training_job_inherits_trained_on_hashes_from_checkpoint(
    unsplit_run, trained_model, tmp_path
):
    weights = str(unsplit_run[1] / "best.pth")
    config = make_run_config("detr_r50", trained_model[1], tmp_path, load_from=weights)
    assert len(resolve_training(config).metadata.trained_on.split()) == 6 + 10


def test_image_in_both_splits_is_reported_and_excluded_from_validation(
    shapes, tmp_path, run_command, log_messages
):
    def copy_first_training_labels(content):
        training = json.loads((shapes / "annotations/instances_train.json").read_text())
        copied_records = [
            record | {"id": -record["id"]}
            for record in training["annotations"]
            if record["image_id"] == 1
        ]
        other_records = [record for record in content["annotations"] if record["image_id"] != 1]
        content["annotations"] = copied_records + other_records

    data = copy_dataset(shapes, tmp_path / "data", copy_first_training_labels)
    shutil.copy(data / "train/00001.png", data / "val/00001.png")
    expected_message = "val/00001.png: copies of images that are read"
    assert expected_message in run_command("check-data", data)
    runner = build_runner(make_run_config("detr_r50", data, tmp_path / "run"))
    assert len(runner.val_dataloader.dataset) == 3
    assert len(DATASETS.build(runner.job.config.val_dataloader.dataset)) == 3
    assert any(expected_message in message for message in log_messages)


def test_errors_for_data_of_only_training_images_suggest_working_options(
    unsplit_run, tmp_path, run_command
):
    data, work_dir = unsplit_run
    weights = str(work_dir / "best.pth")
    subset = tmp_path / "subset"
    write_data(DataFolder(data).source("train").load(), subset, "coco")
    with pytest.raises(InputError, match="earlier run's data, with another --data") as error:
        resolve_training(make_run_config("detr_r50", subset, tmp_path, load_from=weights))
    assert "--split" not in str(error.value)
    for roots in ([str(subset), str(data)], [str(data), str(subset)]):
        config = make_run_config("detr_r50", subset, tmp_path, load_from=weights, data_root=roots)
        assert resolve_training(config).data.get_annotations("val")[0].images

    arguments = "evaluate", "--weights", weights, "--data", subset, "--out", tmp_path
    assert "--split train" in run_command(*arguments, status=2)
    assert json.loads(run_command(*arguments, "--split", "train", "--json"))["images"] == 5
