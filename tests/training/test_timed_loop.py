"""Time limits and the console, on a clock that only steps and validations advance."""

import re
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine import Config, MessageHub
from mmengine.logging import MMLogger
from mmengine.optim import CosineAnnealingLR
from mmengine.runner import ValLoop
from torch.utils.data import DataLoader

import detr_plugins
from detr_plugins.checkpoints import serialization
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.jobs.work_dir import find_latest_checkpoint
from detr_plugins.training.history import get_initial_metrics
from detr_plugins.training.initial_validation import InitialValidationHook
from detr_plugins.training.timed_loop import SAVING_SECONDS, TimedTrainLoop, get_completed_epochs
from tools.shapes import write_shapes_dataset

from ..support.runs import read_logged_values, save_untrained_checkpoint, write_user_config


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    for module in ("timed_loop", "progress", "validation_subset"):
        monkeypatch.setattr(f"detr_plugins.training.{module}.time", clock)
    return clock


class Batches(list):
    """A data loader."""

    batch_sampler = None
    dataset = property(lambda self: self)


class SimulatedRunner:
    """Records what a `TimedTrainLoop` does with batches of two images."""

    world_size = 1
    hooks = _hooks = ()
    val_evaluator = SimpleNamespace(metrics=[])
    val_dataloader = property(lambda self: self.val_loop.dataloader)
    epoch = property(lambda self: self.train_loop.epoch)

    def __init__(
        self,
        clock,
        epoch_length,
        image_seconds,
        *,
        step_seconds=1,
        validation_image_count=100,
        labeled_images=None,
        test_image_count=0,
        minutes=8,
        saved_state=None,
        knows_classes=False,
    ):
        self.clock = clock
        self.start_time = clock.now
        self.step_seconds = step_seconds
        self.image_seconds = image_seconds
        self.labeled_images = labeled_images or range(validation_image_count)
        self.test_image_count = test_image_count
        self.knows_classes = knows_classes
        self.cfg = Config({"train_dataloader": {"batch_size": 2}})
        self.logger = MMLogger.get_current_instance()
        self.message_hub = MessageHub("clock")
        self.message_hub.update_info_dict(saved_state or {})
        self.model = SimpleNamespace(train=list, train_step=self.train_step)
        self.optim_wrapper = SimpleNamespace()
        self.optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
        scheduler = CosineAnnealingLR(self.optimizer, end=14 * epoch_length, by_epoch=False)
        self.param_schedulers = [scheduler]
        loader = DataLoader(range(validation_image_count), collate_fn=self.collate)
        self.val_loop = SimpleNamespace(dataloader=loader, run=self.validate)
        self.train_loop = TimedTrainLoop(
            self, Batches(range(epoch_length)), minutes, max_epochs=14, val_interval=7
        )
        self.batches = []
        self.learning_rates = []
        self.validations = {}  # The images, by the number of steps before them.
        self.train_loop.run()

    def collate(self, images):
        (image,) = images
        truth = SimpleNamespace(labels=[0] if image in self.labeled_images else [])
        return {"inputs": images, "data_samples": [DetDataSample(metainfo={"truth": truth})]}

    def call_hook(self, name, **_):
        if name == "before_train":
            InitialValidationHook().before_train(self)

    def train_step(self, batch, **_):
        self.clock.now += self.step_seconds
        self.batches.append(batch)
        self.learning_rates.append(self.optimizer.param_groups[0]["lr"])
        return {}

    def validate(self):
        images = self.validations[len(self.batches)] = []
        for batch in self.val_dataloader:
            self.clock.now += self.image_seconds
            images += batch["inputs"]
        return {"AP": 0.5}

    def get_total_seconds(self):
        """Include what follows the loop: the test, if there is time for it, and saving."""
        test_seconds = (
            self.train_loop.has_time_for_test * self.test_image_count * self.image_seconds
        )
        return self.clock.now - self.start_time + test_seconds + SAVING_SECONDS


@pytest.mark.parametrize("epoch_length", [10, 150, 2000])
@pytest.mark.parametrize(
    ("image_seconds", "test_image_count"), [(0.02, 0), (0.15, 300), (1.2, 0), (1.2, 30)]
)
def test_time_limit_covers_the_whole_schedule(epoch_length, image_seconds, test_image_count, clock):
    run = SimulatedRunner(clock, epoch_length, image_seconds, test_image_count=test_image_count)
    assert 477 <= run.get_total_seconds() <= 480
    assert run.train_loop.has_time_for_test
    assert max(run.validations) == len(run.batches)
    assert min(after - before for before, after in pairwise(run.validations)) > 30
    assert run.learning_rates[0] == 1
    assert run.learning_rates[-1] < 0.001


@pytest.mark.parametrize("epoch_length", [10, 150, 2000])
def test_epochs_are_passes_over_the_data(epoch_length, clock):
    run = SimulatedRunner(clock, epoch_length, 0.1)
    assert run.batches == [step % epoch_length for step in range(len(run.batches))]
    assert run.epoch == len(run.batches) // epoch_length
    assert get_completed_epochs(run) == pytest.approx(len(run.batches) / epoch_length)


def test_large_validation_set_is_subsampled_and_the_test_skipped(clock):
    run = SimulatedRunner(
        clock,
        1150,
        0.7,
        step_seconds=1.6,
        validation_image_count=656,
        test_image_count=329,
        minutes=4,
    )
    assert 236 <= run.get_total_seconds() <= 240
    assert len(run.batches) * 1.6 > 0.7 * 240
    assert not run.train_loop.has_time_for_test
    first, last = run.validations.values()
    assert first == last
    assert len(set(first)) == 36
    assert {image * 4 // 656 for image in first} == {0, 1, 2, 3}  # From all over the data set.


def test_subset_of_sparse_labels_includes_an_object(clock):
    (default_subset, *_) = SimulatedRunner(clock, 100, 2).validations.values()
    labeled_image = min(set(range(100)) - set(default_subset))
    run = SimulatedRunner(clock, 100, 2, labeled_images=[labeled_image])
    assert {images[-1] for images in run.validations.values()} == {labeled_image}


def test_slow_model_is_validated_only_at_the_end(clock):
    run = SimulatedRunner(clock, 200, 6, step_seconds=36, validation_image_count=656, minutes=4)
    assert list(run.validations) == [len(run.batches)]
    assert len(run.validations[len(run.batches)]) == 10
    assert run.get_total_seconds() <= 240
    assert len(run.batches) * 36 > 0.5 * 240


def test_initial_validation_of_a_slow_model_is_abandoned(clock):
    run = SimulatedRunner(
        clock, 200, 6, step_seconds=36, validation_image_count=656, minutes=4, knows_classes=True
    )
    assert get_initial_metrics(run) == {}
    assert [len(images) for images in run.validations.values()] == [5, 10]
    assert run.get_total_seconds() <= 240


@pytest.mark.parametrize(("knows_classes", "min_training_fraction"), [(False, 0.55), (True, 0.5)])
def test_random_runs_meet_time_limit_and_mostly_train(knows_classes, min_training_fraction, clock):
    generator = np.random.default_rng(0)
    for _ in range(40):
        step_seconds = generator.uniform(1, 4)
        image_count = int(10 ** generator.uniform(0.5, 3.5))
        run = SimulatedRunner(
            clock,
            int(10 ** generator.uniform(0, 2.5)),
            step_seconds * generator.uniform(0.02, 0.6),
            step_seconds=step_seconds,
            validation_image_count=image_count,
            test_image_count=int(image_count * generator.choice([0, 0.1, 1])),
            minutes=4,
            knows_classes=knows_classes,
        )
        assert run.get_total_seconds() <= 240
        assert len(run.batches) * step_seconds > min_training_fraction * 240
        assert bool(get_initial_metrics(run)) == knows_classes
        assert len({tuple(images) for images in run.validations.values()}) == 1


def test_resumed_run_continues_its_schedule_and_its_epoch(clock):
    saved_state = {"timed_progress": 0.5, "timed_epoch_fraction": 0.3}
    run = SimulatedRunner(clock, 10, 0.02, saved_state=saved_state)
    assert run.learning_rates[0] == pytest.approx(0.5)
    assert 237 <= run.get_total_seconds() <= 240
    assert get_completed_epochs(run) == pytest.approx(0.3 + len(run.batches) / 10)


def test_new_time_limit_extends_a_finished_run(clock):
    run = SimulatedRunner(clock, 10, 0.02, saved_state={"timed_progress": 1, "timed_seconds": 240})
    assert run.learning_rates[0] == pytest.approx(0.5)
    assert 237 <= run.get_total_seconds() <= 240


def test_run_with_a_best_score_on_all_images_keeps_using_them(clock):
    """Release 0.3.0 stored this state."""
    saved_state = {"timed_progress": 0.2, "timed_validation": 120, "best_score": 0.3}
    run = SimulatedRunner(clock, 10, 1.2, saved_state=saved_state)
    assert [sorted(images) for images in run.validations.values()] == [list(range(100))]
    assert run.get_total_seconds() <= 0.8 * 480


@pytest.fixture
def slow_machine(clock, monkeypatch):
    """Ten seconds for a step, and one for a validation image."""

    def add_delay(loop_type, seconds):
        run_iter = loop_type.run_iter

        def run_iter_slowly(*arguments):
            clock.now += seconds
            run_iter(*arguments)

        monkeypatch.setattr(loop_type, "run_iter", run_iter_slowly)

    add_delay(TimedTrainLoop, 10)
    add_delay(ValLoop, 1)
    return clock


@pytest.mark.slow
def test_timed_run_reports_time_steps_and_passes(shapes, tmp_path, slow_machine, capsys):
    weights = save_untrained_checkpoint("detr_r50", tmp_path)
    config = write_user_config(tmp_path, shapes)
    run = detr_plugins.train(config, weights=weights, work_dir=tmp_path / "run", minutes=3, began=1)
    learning_rates = read_logged_values(run.folder, "base_lr")
    assert len(learning_rates) == 15
    assert max(learning_rates) > 9e-5
    assert learning_rates[-1] < 1.2e-5
    assert slow_machine.now - 1 <= 180
    (checkpoint,) = run.folder.glob("iter_*.pth")
    assert checkpoint.name == "iter_15.pth"
    assert read_checkpoint(checkpoint).meta["epoch"] == 3
    printed = capsys.readouterr().out
    lines = re.findall(r"^Step (\d+), epoch ([\d.]+): loss .* of (.*)$", printed, re.M)
    assert len(lines) == 5  # After steps 3 and 5, and then twice a minute.
    for step, epoch, total in lines:
        assert (float(epoch), total) == (int(step) / 4, "0:03:00")
    assert "15 steps, 3.75 epochs" in printed
    assert "Initial weights: AP" in printed


@pytest.mark.slow
def test_interrupted_run_resumes_inside_an_epoch_on_the_same_subset(
    tmp_path, slow_machine, monkeypatch, capsys
):
    data = write_shapes_dataset(tmp_path / "data", 14, 40, [(32, 32)])
    config = write_user_config(tmp_path, data, **{"optim_wrapper.accumulative_counts": 7})
    work_dir = tmp_path / "run"
    save = serialization.save_checkpoint

    def save_until_interrupted(content, path):
        if content["meta"]["iter"] > 4:
            raise KeyboardInterrupt
        save(content, path)

    with monkeypatch.context() as patch:
        patch.setattr(serialization, "save_checkpoint", save_until_interrupted)
        with pytest.raises(KeyboardInterrupt):
            detr_plugins.train(config, work_dir=work_dir, minutes=3, began=1)
    assert "Step 3, epoch 0.43: AP" in capsys.readouterr().out

    run = detr_plugins.train(work_dir=work_dir, resume=True, began=slow_machine.now)
    meta = read_checkpoint(find_latest_checkpoint(work_dir)).meta
    assert meta["iter"] > 7
    assert meta["epoch"] == meta["iter"] // 7
    assert run.notes == [
        "To keep the time limit, the run used a random 19 of 40 validation images."
    ]

    before = slow_machine.now
    detr_plugins.train(work_dir=work_dir, resume=True, epochs=meta["epoch"] + 1)
    assert (slow_machine.now - before) % 19 == 0 < slow_machine.now - before
