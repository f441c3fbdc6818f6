"""Batching and overlap, from `group_into_batches` up to the prediction of a data set."""

from types import SimpleNamespace

import numpy as np
import PIL.Image

from detr_plugins import Predictor
from detr_plugins.errors import InputError
from detr_plugins.inference.dataset_inference import predict_dataset
from detr_plugins.runtimes.batching import group_into_batches
from detr_plugins.runtimes.preprocessing import resize_with_pillow
from detr_plugins.structures.annotations import ImageRecord

from ..support.oracle import COLOR_NAMES, OracleEngine, make_test_image


class AsynchronousOracle(OracleEngine):
    """A `TensorEngine` that logs the size of each batch when it is launched, and each wait."""

    on_gpu = True
    resize_on_host = staticmethod(resize_with_pillow)

    def __init__(self):
        super().__init__()
        self.events = []

    def can_resize(self, image):
        return False

    def retain_pixels(self, image):
        return image

    def run_self_check(self):
        self.events.append("self-check")

    def launch(self, images, output):
        self.events.append(len(images))

        def wait():
            self.events.append("wait")
            return self(images, output)

        return wait


def make_asynchronous_predictor(monkeypatch):
    engine = AsynchronousOracle()
    monkeypatch.setattr("detr_plugins.inference.predictor.open_model", lambda *_: engine)
    return Predictor("oracle", batch_size=2)


def test_batches_are_full_and_of_one_size_or_have_one_item():
    batches = group_into_batches("abbbbbcc---", lambda item: None if item == "-" else item, 3)
    assert list(map("".join, batches)) == ["a", "bbb", *"bbcc---"]


def test_next_batch_is_launched_before_the_previous_one_is_read(monkeypatch):
    predictor = make_asynchronous_predictor(monkeypatch)
    images = [np.roll(make_test_image(), shift, 0) for shift in range(5)]
    *results, error = (outcome for _, outcome in predictor.predict_items([*images, b"text"]))
    assert [round(result.boxes[0, 1]) for result in results] == list(range(5))
    assert isinstance(error, InputError)
    assert predictor.engine.events == [2, 2, "wait", 1, "wait", "wait"]
    predictor.engine.events.clear()
    assert len(predictor(make_test_image((100, 100)), tile=80)) == 3
    assert predictor.engine.events == [2, 2, "wait", "wait"]


def test_data_set_is_batched_by_size_and_returned_in_its_order(monkeypatch, tmp_path):
    predictor = make_asynchronous_predictor(monkeypatch)
    records = []
    for index, size in enumerate([(60, 64), (48, 64)] * 2):
        path = tmp_path / f"{index}.png"
        PIL.Image.fromarray(np.roll(make_test_image(size), index, 0)).save(path)
        records.append(ImageRecord(index, path.name, size, str(path)))
    detections = predict_dataset(predictor, SimpleNamespace(images=records, classes=COLOR_NAMES))
    assert [round(image.boxes[0, 1]) for image in detections] == list(range(4))
    assert predictor.engine.events == ["self-check", 2, 2, "wait", "wait"]
