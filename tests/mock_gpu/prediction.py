"""A `Predictor` on the mock GPU."""

from contextlib import contextmanager
from unittest.mock import patch

from detr_plugins import Predictor
from detr_plugins.acceleration.self_check import check_runner
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from tests.support.models import build_model


def build_predictor(name, **options):
    """Return a predictor for a full-size model with random weights."""
    config = load_config(name)
    config.model = strip_weight_initialization(config.model)
    detector = build_model(config).cuda().eval()
    detector.cfg = config
    detector.dataset_meta = {"classes": [str(label) for label in range(80)]}
    return Predictor(detector, **options)


@contextmanager
def pass_self_check(cache_directory):
    """Replace only the self-check's process, which needs values. Its passes go to `cache_directory`."""

    def report_passes(task_path, timeout_seconds):
        return 0, f"{check_runner.PASSED_LINE}\n" * 3  # Attention, resizing and prediction.

    with (
        patch.object(check_runner, "run_task", report_passes),
        patch.object(check_runner, "_get_cache_directory", lambda: cache_directory),
    ):
        yield
