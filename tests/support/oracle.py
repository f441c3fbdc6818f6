"""A mock engine with perfect detections: each red, green or blue connected component is an object."""

import cv2
import numpy as np

from detr_plugins import Predictor
from detr_plugins.checkpoints.metadata import ModelMetadata
from detr_plugins.structures.detections import ImageDetections
from detr_plugins.structures.rle import encode_dense_mask

COLOR_NAMES = ("red", "green", "blue")
BOX_MARGIN = 0.4  # In pixels, on each side of every box.


class OracleEngine:
    """An object's score is its brightness. `duplicates` repeats each at a score 0.01 lower."""

    on_gpu = False
    fixed_size = None

    def __init__(self, masks=True, duplicates=False, **metadata):
        self.metadata = ModelMetadata(COLOR_NAMES, **metadata)
        self.masks = masks
        self.duplicates = duplicates
        self.calls = 0  # The number of images processed.

    def __call__(self, images, output):
        self.calls += len(images)
        return [
            self._detect_objects(image.pixels[::-1]).filter_by_score(output.min_score)
            for image in images
        ]

    def _detect_objects(self, rgb):
        records = []  # x, y, width, height, label, score
        masks = []
        for label, channel in enumerate(rgb):
            foreground = (channel > 30).view(np.uint8)
            component_count, component_ids, statistics, _ = cv2.connectedComponentsWithStats(
                foreground
            )
            for component_id in range(1, component_count):
                box = statistics[component_id, :4] + BOX_MARGIN * np.array([-1, -1, 2, 2])
                mask = component_ids == component_id
                for copy_index in range(1 + self.duplicates):
                    records.append([*box, label, channel[mask].max() / 255 - 0.01 * copy_index])
                    masks.append(encode_dense_mask(mask))
        records = np.reshape(records, (-1, 6))
        detections = ImageDetections.from_xywh(
            records[:, :4], records[:, 4].astype(int), records[:, 5], masks if self.masks else None
        )
        return detections.select_by_index(np.argsort(-detections.scores, kind="stable"))


def make_oracle_predictor(monkeypatch, masks=True, duplicates=False, metadata=None, **options):
    """Patch every `Predictor` to run an `OracleEngine`, and return one with these `options`."""
    engine = OracleEngine(masks, duplicates, **metadata or {})
    monkeypatch.setattr("detr_plugins.inference.predictor.open_model", lambda *_, **__: engine)
    return Predictor("oracle", **options)


def make_test_image(size=(48, 64)):
    """Return RGB: a red square at the top left, a dimmer hollow green square and a still dimmer blue bar."""
    rgb = np.zeros((*size, 3), np.uint8)
    rgb[:10, :12, 0] = 250
    rgb[20:40, 20:40, 1] = 200
    rgb[5:9, 40:60, 2] = 120
    rgb[25:35, 25:35] = 0
    return rgb
