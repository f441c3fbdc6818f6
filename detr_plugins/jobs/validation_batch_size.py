"""The default batch size of validation and testing."""

from mmengine import Config

from ..configuration.accessors import get_type_name

MAX_VALIDATION_BATCH_SIZE = 8


def choose_validation_batch_size(config: Config, is_on_gpu: bool) -> int:
    """Return a batch size above 1 only where it is faster, and where it changes no result.

    Predicting an image takes under a tenth of the memory of training on one, so half the training
    batch adds less than 5%.
    """
    ignores_padding = get_type_name(config.model) == "SetPredictionDetector"
    # A tiled loop batches the tiles, and its images are large.
    is_tiled = any("tile" in (config.get(key) or {}) for key in ("val_cfg", "test_cfg"))
    if not (is_on_gpu and ignores_padding) or is_tiled:
        return 1
    training_batch_size = (config.get("train_dataloader") or {}).get("batch_size", 1)
    return min(max(training_batch_size // 2, 1), MAX_VALIDATION_BATCH_SIZE)
