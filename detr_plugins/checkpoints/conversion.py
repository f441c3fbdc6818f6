"""Converting other projects' weights and configs to this package's formats."""

from dataclasses import replace
from pathlib import Path

from mmengine import Config

from ..configuration.configs import ConfigSource, load_config, uses_set_prediction_detector
from ..errors import InputError
from ..families.mmdet_conversion import convert_mmdet_config, get_mmdet_families
from ..outputs import OutputType, check_output, write_text
from . import serialization
from .builder import load_detector
from .checkpoint_metadata import FORMAT_VERSION, METADATA_KEY
from .reading import WeightsSource, read_checkpoint


def _convert_weights(weights: WeightsSource, config: Config | None, output_path: Path) -> list[str]:
    check_output(output_path, OutputType.NEW_FILE)
    checkpoint = read_checkpoint(weights, config)
    state_dict = checkpoint.converted_state
    meta = {METADATA_KEY: {"format_version": FORMAT_VERSION}}
    is_detector = any(key.startswith(("neck.", "transformer.")) for key in state_dict)
    if config is not None or is_detector:
        detector = load_detector(config, checkpoint, "cpu")
        metadata = replace(checkpoint.metadata, replaced_preparation=None, options=None)
        state_dict = detector.state_dict()
        meta = {
            METADATA_KEY: serialization.serialize_metadata(detector.cfg, metadata),
            "dataset_meta": detector.dataset_meta,
        }
    serialization.save_checkpoint({"meta": meta, "state_dict": state_dict}, output_path)
    return [f"Wrote {output_path}"]


def _convert_mmdet_model(
    weights: WeightsSource | None, mmdet_config: Config, output_path: Path
) -> list[str]:
    config_path = output_path.with_suffix(".py")
    check_output(config_path, OutputType.NEW_FILE)
    if weights is not None and output_path == config_path:
        raise InputError(
            f"--out={output_path} must name the weights, such as model.pth. "
            "The config is written to the same directory."
        )
    config, dropped_settings = convert_mmdet_config(mmdet_config)
    messages = [f"Not carried over: {setting}" for setting in dropped_settings]
    if weights is not None:
        messages += _convert_weights(weights, config, output_path)
        config.load_from = str(output_path.absolute())
        config.model.bbox_head.num_classes = len(read_checkpoint(output_path).class_names or ())
    write_text(config_path, config.pretty_text, OutputType.NEW_FILE)
    return [*messages, f"Wrote {config_path}"]


def _needs_conversion(config: Config) -> bool:
    """Return False for this package's detector, and for RetinaNet or Mask R-CNN on its DPT backbone."""
    if uses_set_prediction_detector(config):
        return False
    has_dpt_backbone = config.model.get("backbone", {}).get("type") == "DePatchPVT"
    return not has_dpt_backbone or config.model.type in get_mmdet_families()


def convert_model(
    weights: WeightsSource | None, config: ConfigSource | None, output_path: Path
) -> list[str]:
    """Write the converted `weights` to `output_path`, and return the messages to print.

    If `config` is one of MMDetection's, its conversion goes to `output_path` with the suffix .py.
    """
    loaded_config = None if config is None else load_config(config)
    if loaded_config is not None and _needs_conversion(loaded_config):
        return _convert_mmdet_model(weights, loaded_config, output_path)
    if weights is None:
        raise InputError("Nothing to convert. Give weights, an MMDetection config, or both.")
    return _convert_weights(weights, loaded_config, output_path)
