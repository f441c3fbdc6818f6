from html.parser import HTMLParser

import numpy as np
import PIL.Image

from detr_plugins.evaluation.comparison import draw_comparison
from detr_plugins.evaluation.error_analysis import ErrorAnalysis
from detr_plugins.evaluation.report import write_report
from detr_plugins.evaluation.scoring import evaluate_image, summarize_evaluations
from detr_plugins.structures.annotations import GroundTruth
from detr_plugins.structures.detections import ImageDetections
from detr_plugins.structures.rle import encode_dense_mask

from .examples import make_image_evaluation


def test_comparison_draws_ground_truth_and_predicted_masks(tmp_path):
    image_path = tmp_path / "black.png"
    PIL.Image.new("RGB", (480, 480)).save(image_path)
    boxes = np.array([[0.0, 0, 480, 480]])
    labels = np.zeros(1, int)
    triangle = [[200, 100, 400, 100, 400, 300]]
    ground_truth = GroundTruth(
        boxes, labels, np.ones(1), np.zeros(1, bool), [triangle], (480, 480), is_repaired=False
    )
    mask = np.zeros((480, 480), bool)
    mask[300:400, 100:200] = True
    detections = ImageDetections.from_xywh(boxes, labels, np.ones(1), [encode_dense_mask(mask)])
    image = evaluate_image(ground_truth, detections, str(image_path))
    analysis = ErrorAnalysis(summarize_evaluations([image], ["a"], strict=False))
    is_drawn = np.asarray(draw_comparison(analysis, analysis.images[0], 0.5).convert("L")) > 40
    left_panel = is_drawn[:, :480]
    right_panel = is_drawn[:, -480:]
    assert (left_panel[150, 350], left_panel[350, 150]) == (True, False)
    assert (right_panel[150, 350], right_panel[350, 150]) == (False, True)


def test_report_of_1200_classes_is_small_and_escapes_names(shapes, tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x>']
    names += [f"class {number}" for number in range(1198)]
    image_path = str(shapes / "val/00002.png")
    images = [
        make_image_evaluation([(label, 0)], [((label + label % 2) % 1200, 0, 0.9)], image_path)
        for label in range(1200)
    ]
    report_path = tmp_path / "report.html"
    analysis = ErrorAnalysis(summarize_evaluations(images, names, strict=False))
    write_report(analysis, names[0], report_path)
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(report_path.read_text())
    assert set(names) <= set(texts)
    assert [name for name, _ in tags].count("script") == 1
    assert all(attributes["src"].startswith("data:") for name, attributes in tags if name == "img")
    assert report_path.stat().st_size < 1.5e6
