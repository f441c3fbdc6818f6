"""MMDetection's scripts, on a config that inherits a built-in one and on a resolved config."""

import json
import math
import re
import runpy
import shutil
import sys

import cv2
import mmengine
import pytest
import torch
from mmdet.apis import inference_detector
from mmengine.registry import init_default_scope
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detr_plugins.checkpoints.builder import load_detector

from ..support.forks import get_mmdet_tool_path, run_mmdet_tool
from ..support.runs import (
    ROOT,
    assert_no_warnings,
    build_mim_job,
    copy_dataset,
    make_run_config,
    run_process,
    write_user_config,
)


@pytest.fixture(scope="module")
def run_directory(shapes, tmp_path_factory):
    """A config and its run, trained on a copy of the data that has since been deleted."""
    directory = tmp_path_factory.mktemp("tools")
    init_default_scope("mmdet")
    build_mim_job(
        write_user_config(directory, name="deformable_detr_r50"),
        directory / "run",
        data_root=str(copy_dataset(shapes, directory / "deleted_data")),
    ).train()
    shutil.rmtree(directory / "deleted_data")
    return directory


@pytest.fixture(params=["my.py", "run/my.py"])
def run_script(request, run_directory, shapes, tmp_path, monkeypatch):
    """A function that runs one of MMDetection's scripts in this process."""

    def run_as_main(script, *arguments, options=()):
        argv = [
            run_directory / request.param,
            *arguments,
            "--cfg-options",
            f"data_root={shapes}",
            *options,
        ]
        monkeypatch.setattr(sys, "argv", [script, *map(str, argv)])
        runpy.run_path(str(get_mmdet_tool_path(script)), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "0")
    return run_as_main


@pytest.mark.slow
def test_test_script_draws_images_and_writes_results_for_the_confusion_matrix(
    run_script, run_directory, tmp_path
):
    run_script(
        "test.py",
        run_directory / "run/best.pth",
        "--show-dir",
        tmp_path / "shown",
        "--out",
        "r.pkl",
        "--work-dir",
        "w",
    )
    # The ground truth is drawn beside the detections.
    assert cv2.imread(str(tmp_path / "shown/00002.png")).shape == (64, 2 * 96, 3)
    run_script("analysis_tools/confusion_matrix.py", "r.pkl", "matrix")
    assert (tmp_path / "matrix/confusion_matrix.png").is_file()


def test_tta_merges_original_and_mirrored_detections(
    run_script, run_directory, tmp_path, log_messages
):
    weights = run_directory / "run/best.pth"
    run_script(
        "test.py", weights, "--tta", "--out", "r.pkl", "--work-dir", "w", options=["device=cpu"]
    )
    assert any("Test-time augmentation" in line and "RandomFlip" in line for line in log_messages)

    result = mmengine.load(tmp_path / "r.pkl")[0]
    image = cv2.imread(result["img_path"])
    detector = load_detector(weights=weights, device="cpu")
    original = inference_detector(detector, image).pred_instances.bboxes
    mirrored = inference_detector(detector, image[:, ::-1].copy()).pred_instances.bboxes
    mirrored[:, [0, 2]] = image.shape[1] - mirrored[:, [2, 0]]
    merged = result["pred_instances"]["bboxes"]
    is_original = torch.cdist(merged, original, p=math.inf).amin(1) < 0.02
    is_mirrored = torch.cdist(merged, mirrored, p=math.inf).amin(1) < 0.02
    assert (is_original | is_mirrored).all()
    assert not is_original.all()
    assert not is_mirrored.all()


def test_browse_dataset_draws_every_training_image(run_script, tmp_path):
    run_script("analysis_tools/browse_dataset.py", "--output-dir", "drawn", "--not-show")
    assert len(list((tmp_path / "drawn").iterdir())) == 8


@pytest.mark.slow
def test_get_flops_reports_flops_and_the_parameter_count(run_script, run_directory, capsys):
    run_script("analysis_tools/get_flops.py", "--num-images", 1)
    parameter_count = sum(
        parameter.numel()
        for parameter in load_detector(weights=run_directory / "run/best.pth").parameters()
    )
    output = capsys.readouterr().out
    assert float(re.search(r"Params: ([\d.]+)M", output)[1]) == round(parameter_count / 1e6, 3)
    assert float(re.search(r"Flops: ([\d.]+)", output)[1]) > 0


@pytest.mark.slow
def test_train_script_resumes_with_amp_and_test_script_scores_the_checkpoint(
    shapes, tmp_path, run_command
):
    config_path = tmp_path / "c.py"
    make_run_config("deformable_detr_r50", "elsewhere", tmp_path).dump(config_path)
    run_command("train", config_path, "--data", shapes)
    options = "--cfg-options", f"data_root={shapes}"
    flags = "--resume", "--amp", "--auto-scale-lr"
    output = run_mmdet_tool("train.py", config_path, *flags, *options, "train_cfg.max_epochs=2")
    assert "resumed epoch: 1, iter: 4" in output
    assert_no_warnings(output)
    assert "bf16" in output
    assert "attention backend" in output

    weights = tmp_path / "epoch_2.pth"
    output = run_mmdet_tool("test.py", config_path, weights, "--out", tmp_path / "r.pkl", *options)
    # MMDetection logs this warning with --out.
    assert_no_warnings(output.replace("WARNING - The prefix is not set", ""))
    assert "coco/bbox_mAP:" in output
    assert (tmp_path / "r.pkl").exists()
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=True)['meta'])"
    assert "triangle" in run_process(sys.executable, "-c", code, weights).stdout


@pytest.mark.slow
def test_published_detr_has_the_ap_of_the_transformers_library(real_data, tmp_path):
    """Use every fifth image. pycocotools scores the stored detections of transformers."""
    source = real_data / "coco_val45"
    ground_truth = json.loads((source / "instances.json").read_text())
    ground_truth["images"] = ground_truth["images"][::5]
    image_ids = {image["id"] for image in ground_truth["images"]}

    def select_records(records):
        return [record for record in records if record["image_id"] in image_ids]

    ground_truth["annotations"] = select_records(ground_truth["annotations"])
    data = tmp_path / "data"
    data.mkdir()
    (data / "instances.json").write_text(json.dumps(ground_truth))
    for image in ground_truth["images"]:
        shutil.copy(source / "images" / image["file_name"], data)

    hf_detections = json.loads((source / "detr_r50_detections.json").read_text())
    coco = COCO(data / "instances.json")
    reference = COCOeval(coco, coco.loadRes(select_records(hf_detections)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    arguments = ROOT / "configs/detr_r50.py", "facebook/detr-resnet-50"
    options = "--work-dir", tmp_path / "run", "--cfg-options", f"data_root={data}", "precision=fp32"
    output = run_mmdet_tool("test.py", *arguments, *options)
    actual_ap = float(output.rpartition("coco/bbox_mAP: ")[2].split()[0])
    assert actual_ap == pytest.approx(reference.stats[0], abs=0.002)
