"""A job's data sets share the classes that the data determines."""

import pytest

from detr_plugins.errors import InputError

from ..support.runs import build_job, build_runner, copy_dataset, make_run_config

CONFIG_NAME = "deformable_detr_r50"


@pytest.mark.slow
def test_classes_are_matched_by_name_across_splits(shapes, tmp_path):
    def renumber_categories(content):
        content["categories"].reverse()
        for record in content["categories"]:
            record["id"] = 10 - record["id"]
        for record in content["annotations"]:
            record["category_id"] = 10 - record["category_id"]

    runners = [
        build_runner(make_run_config(CONFIG_NAME, data, tmp_path / "run"))
        for data in (shapes, copy_dataset(shapes, tmp_path / "data", renumber_categories))
    ]
    expected_labels, actual_labels = (
        [item["data_samples"].truth.labels.tolist() for item in runner.val_dataloader.dataset]
        for runner in runners
    )
    assert actual_labels == expected_labels
    assert len({label for labels in actual_labels for label in labels}) > 1


def test_validation_only_class_raises_input_error(shapes, tmp_path):
    def misspell_class(content):
        content["categories"][2]["name"] = "disk"

    data = copy_dataset(shapes, tmp_path / "data", misspell_class)
    with pytest.raises(InputError, match=r"class 'disk'.* meant to be 'disc'"):
        build_job(make_run_config(CONFIG_NAME, data, tmp_path)).train()


def test_concatenated_datasets_share_one_class_list(shapes, tmp_path):
    def reverse_category_ids(content):
        for record in content["categories"]:
            record["id"] = 4 - record["id"]
        for record in content["annotations"]:
            record["category_id"] = 4 - record["category_id"]

    copy_dataset(shapes, tmp_path / "all", reverse_category_ids, "train")
    copy_dataset(shapes, tmp_path / "all/more/deeper")
    config = make_run_config("detr_r50", tmp_path / "all", tmp_path / "run")
    dataset_config = config.train_dataloader.dataset
    config.train_dataloader.dataset = {
        "type": "ConcatDataset",
        "datasets": [dataset_config, {**dataset_config, "data_root": "more/deeper"}],
    }
    runner = build_runner(config)
    labels = [
        [
            runner.train_dataloader.dataset.get_data_info(index + offset)["truth"].labels.tolist()
            for index in range(8)
        ]
        for offset in (0, 8)
    ]
    assert labels[0] == labels[1]
    assert runner.model.bbox_head.num_classes == 3
