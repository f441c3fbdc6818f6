import json
import zipfile

from pycocotools.coco import COCO

from ..support.runs import save_untrained_checkpoint


def test_submission_loads_in_pycocotools(shapes, tmp_path, run_command):
    image_info = json.loads((shapes / "annotations/instances_val.json").read_text())
    del image_info["annotations"]
    for category in image_info["categories"]:
        category["id"] *= 7
    (tmp_path / "info.json").write_text(json.dumps({**image_info, "info": {}}))
    run_command(
        "submission",
        *("--weights", save_untrained_checkpoint("dino_r50", tmp_path)),
        *("--image-info", tmp_path / "info.json"),
        *("--images", shapes / "val"),
        *("--out", tmp_path / "s.zip"),
    )
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        results = json.loads(archive.read("detections_test-dev2017_detrplugins_results.json"))
    assert len(COCO(tmp_path / "info.json").loadRes(results).anns) == 4 * 36
    assert {result["category_id"] for result in results} == {7, 14, 21}
