"""A training run's HTML report and plots."""

from collections.abc import Mapping
from pathlib import Path

from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..evaluation.comparison import draw_examples
from ..evaluation.error_analysis import ErrorAnalysis
from ..evaluation.report import REPORT_FILE_NAME, write_report
from ..outputs import OutputType, check_output
from ..visualization.drawing import save_jpeg
from ..visualization.pages import replace_details
from ..visualization.plots import plot_bars, plot_curves
from .history import get_error_analysis, get_history, get_initial_metrics
from .progress import format_metrics
from .run_details import describe_run
from .timed_loop import format_epoch, get_completed_epochs
from .validation_subset import describe_subset

CURVES_FILE_NAME = "curves.png"
CLASS_AP_FILE_NAME = "ap_by_class.png"
DETECTIONS_FILE_NAME = "detections.jpg"
# The history key of each curve, by plot title and legend label.
_CURVE_KEYS = {
    "loss": {"training": "loss", "validation": "val_loss"},
    "validation AP": {"AP": "coco/bbox_mAP", "AP50": "coco/bbox_mAP_50"},
    "validation masks": {"AP": "coco/segm_mAP", "AP50": "coco/segm_mAP_50"},
    "validation PQ": {"PQ": "coco_panoptic/PQ"},
}


def _collect_curves(runner: Runner) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """Return the (epoch, value) points by plot title and label. Epoch 0 has the initial weights'."""
    history = get_history(runner)
    initial_points = {key: [(0.0, value)] for key, value in get_initial_metrics(runner).items()}
    return {
        title: {
            label: initial_points.get(key, []) + history.get(key, []) for label, key in keys.items()
        }
        for title, keys in _CURVE_KEYS.items()
        if any(key in history for key in keys.values())
    }


def _collect_details(runner: Runner) -> dict[str, str]:
    details = describe_run(runner)
    if initial_metrics := get_initial_metrics(runner):
        details["Validation before training"] = format_metrics(initial_metrics)
    return details


@HOOKS.register_module()
class ReportHook(Hook):
    """Updates curves.png after each validation. The report and the other images show the best epoch.

    Args:
        images: The number of validation images in detections.jpg.
        threshold: The minimum score of the detections in it. By default, the one with the best F1.
    """

    priority = "LOWEST"  # It runs after the best checkpoint has been saved.

    def __init__(self, images: int = 6, threshold: float | None = None) -> None:
        self.images = images
        self.threshold = threshold
        self._best_analysis: ErrorAnalysis | None = None
        self._title = ""

    def before_train(self, runner: Runner) -> None:
        work_dir = Path(runner.work_dir)
        check_output(work_dir / REPORT_FILE_NAME, OutputType.HTML, option="--work-dir")
        for name in (CURVES_FILE_NAME, CLASS_AP_FILE_NAME, DETECTIONS_FILE_NAME):
            check_output(work_dir / name, OutputType.IMAGE, option="--work-dir")

    def before_val_epoch(self, runner: Runner) -> None:
        self._previous_best_path = runner.message_hub.get_info("best_ckpt")

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        work_dir = Path(runner.work_dir)
        curves = _collect_curves(runner)
        plot_curves(curves, work_dir / CURVES_FILE_NAME)
        best_path = runner.message_hub.get_info("best_ckpt")
        analysis = get_error_analysis(runner)
        if analysis and (best_path is None or best_path != self._previous_best_path):
            self._best_analysis = analysis
            self._title = f"Validation at epoch {format_epoch(get_completed_epochs(runner))}"
            if subset := describe_subset(runner):
                self._title += f", on {subset}"
            self._save_images(analysis, work_dir)
        if self._best_analysis is not None:
            path = work_dir / REPORT_FILE_NAME
            write_report(self._best_analysis, self._title, path, curves, _collect_details(runner))

    @master_only
    def after_test_split(self, runner: Runner, metrics: Mapping[str, float]) -> None:
        """Add the test metrics to the report, which may be from before a resume."""
        path = Path(runner.work_dir, REPORT_FILE_NAME)
        if path.is_file():
            replace_details(
                path, _collect_details(runner) | {"Test split": format_metrics(metrics)}
            )

    def _save_images(self, analysis: ErrorAnalysis, work_dir: Path) -> None:
        ap_by_class = {
            name: ap for name, ap in analysis.metrics["AP_by_class"].items() if ap is not None
        }
        plot_bars(ap_by_class, f"{self._title}: AP by class", work_dir / CLASS_AP_FILE_NAME)
        threshold = analysis.threshold if self.threshold is None else self.threshold
        save_jpeg(draw_examples(analysis, self.images, threshold), work_dir / DETECTIONS_FILE_NAME)
