"""The metadata of a loaded or exported model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from ..structures.annotations import Annotations
from .migrations import recover_training_images


@dataclass(frozen=True)
class ModelMetadata:
    """What inference needs besides the weights. The field names are ONNX metadata keys.

    Attributes:
        classes: The class names, by label.
        preparation: The preprocessing: the test-time resize transforms.
        pad_to_multiple: The divisor of the padded input's height and width, in pixels.
        threshold: The score threshold with the best validation F1.
        pixel_range: The value range of the training images, if they were not 8-bit.
        things: The labels of the thing classes, for a panoptic model with instance masks.
        weighs_by_masks: Whether each score is multiplied by its mask's mean probability.
        trained_on: The training images' content hashes, separated by spaces.
        nms: The IoU threshold of NMS, which was chosen together with `threshold`.
        split_from: See `recover_training_images`.
        tile: The size in pixels of the tiles that the model trained on, or None for whole images.
    """

    classes: Sequence[str] = ()
    preparation: Sequence[dict] = ()
    pad_to_multiple: int = 1
    threshold: float | None = None
    pixel_range: Sequence[float] | None = None
    things: Sequence[int] | None = None
    weighs_by_masks: bool = True
    trained_on: str | None = None
    nms: float | None = None
    split_from: str | None = None
    tile: int | None = None

    def get_training_image_hashes(self, annotations: Annotations | None = None) -> set[str]:
        """Return the training images' content hashes. Release 0.1.0's models need `annotations`."""
        if annotations and self.split_from:
            hashes = recover_training_images(self.split_from, annotations)
            if hashes is not None:
                return hashes
        return set((self.trained_on or "").split())


EXPORTED_FIELDS = {field.name for field in fields(ModelMetadata)} - {"split_from"}
