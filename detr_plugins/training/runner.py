"""mmengine's runner, with safe checkpoints and distributed training on CPUs."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, cast

import mmengine
import torch
from mmengine.dist import master_only
from mmengine.hooks import LoggerHook
from mmengine.logging import MMLogger
from mmengine.model import BaseTTAModel, revert_sync_batchnorm
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from ..checkpoints import serialization
from ..checkpoints.checkpoint_metadata import METADATA_KEY
from ..checkpoints.loading import load_weights
from ..checkpoints.reading import Checkpoint, WeightsSource, read_checkpoint
from ..compat.distributed import init_cpu_process_group, unwrap_model, wrap_in_ddp
from ..configuration.accessors import get_type_name, get_value
from ..configuration.datasets import get_plugin_datasets
from ..configuration.overrides import apply_defaults
from ..data.shared_memory_collate import enable_shared_memory_collate
from ..errors import InputError
from ..evaluation.metrics import NMS_KEY, THRESHOLD_KEY
from ..jobs.resolve import Job
from ..jobs.resuming import match_optimizer_parameters
from ..jobs.runtime_overrides import get_loader_changes
from ..jobs.work_dir import (
    choose_resolved_config_path,
    has_checkpoints,
    lock_work_dir,
    write_resolved_config,
)
from ..ops.devices import choose_device
from ..visualization.loggers import disable_mlflow_telemetry, get_logger_types
from .experiment_logging import ExperimentLoggingHook
from .failures import explain_failures
from .initial_validation import InitialValidationHook, has_weights_for_classes
from .timed_loop import SchedulerStepper, TimedTrainLoop
from .validation_subset import restore_subset

_MMENGINE_HOOKS = (
    "runtime_info",
    "timer",
    "sampler_seed",
    "logger",
    "param_scheduler",
    "checkpoint",
)
_DEFAULT_LOGGING_INTERVAL = 50  # In steps, for a config without a `LoggerHook`.
_RUN_COUNTER = count(1)


class SafeRunner(Runner):
    """Saves checkpoints of built-in types atomically, and loads any format without running its code."""

    job: Job
    start_time: float  # A value of `time.monotonic`.
    test_image_count = (
        0  # The images to evaluate after training, if the time limit must cover them.
    )
    config_path: Path | None = (
        None  # For the resolved config. By default, a path that is not an input.
    )
    weight_adaptations: Sequence[str] = ()  # How the initial weights were adapted to the model.
    knows_classes = False  # The initial weights have all classes. It stays False on resuming.

    @classmethod
    def from_job(cls, job: Job, start_time: float, quiet: bool) -> "SafeRunner":
        """Build the job's runner. If `quiet`, it prints only warnings, and logs the rest to its file."""
        config = apply_defaults(job.config, job.overrides, get_loader_changes(job.config))
        config.update(resume=job.resumes, load_from=job.weights and job.weights.name, brief=quiet)
        for name, hook in list(config.default_hooks.items()):
            if (
                hook is None and name not in _MMENGINE_HOOKS
            ):  # mmengine accepts None only for those.
                del config.default_hooks[name]
        # mmengine shares loggers, visualizers and the message hub between runs of one name.
        name = config.get("experiment_name") or Path(config.filename or "run").stem
        config.experiment_name = f"{name}_{next(_RUN_COUNTER)}"
        (config.get("visualizer") or {}).pop("name", None)
        if job.weights is not None and "backbone" in config.model:
            config.model.backbone.init_cfg = None  # It would only be overwritten.
        vis_backends = get_value(config, "visualizer.vis_backends") or ()
        if any(get_type_name(backend).endswith("MLflowVisBackend") for backend in vis_backends):
            disable_mlflow_telemetry()
        with explain_failures(job.config, job.overrides):
            runner = cast(SafeRunner, cls.from_cfg(config))
        runner.job = job
        runner.start_time = start_time
        for note in job.notes:
            runner.logger.info(note)
        return runner

    def train(self) -> nn.Module:
        work_dir = Path(self.work_dir)
        with lock_work_dir(work_dir), explain_failures(self.job.config, self.job.overrides):
            if not self.job.resumes and has_checkpoints(work_dir):
                raise InputError(
                    f"Another run has saved checkpoints in {work_dir} since this one started."
                )
            _ = self.train_loop, self.val_loop
            self.job = self.job._replace(data=None)  # The loaders' workers must not inherit it.
            self.config_path = self.config_path or choose_resolved_config_path(self.job.config)
            self.register_hook(InitialValidationHook())
            with self._register_experiment_loggers():
                return super().train()

    def _register_experiment_loggers(self) -> AbstractContextManager:
        """Register the hook for the config's `logger`, and return a context that closes its loggers."""
        logger_types = get_logger_types(self.job.config)
        if not logger_types or self.rank != 0:
            return nullcontext()
        intervals = (hook.interval for hook in self.hooks if isinstance(hook, LoggerHook))
        hook = ExperimentLoggingHook(logger_types, next(intervals, _DEFAULT_LOGGING_INTERVAL))
        self.register_hook(hook)
        return hook.close_on_exit()

    def test(self) -> dict:
        with explain_failures(self.job.config, self.job.overrides):
            return super().test()

    def _build_loop(self, split: str, build: Callable[[Any], BaseLoop], loop: Any) -> BaseLoop:
        """Call `build`, and pass the job's parsed annotations to the data sets that it creates."""
        if self.job.data is None or split not in self.job.data.splits:
            return build(loop)
        key = f"{split}_dataloader"
        loader_config = getattr(self, f"_{key}")
        arguments = deepcopy(loader_config)
        datasets = get_plugin_datasets({key: arguments}, split)
        for dataset, annotations in zip(
            datasets, self.job.data.get_annotations(split), strict=True
        ):
            dataset["annotations"] = annotations
        setattr(self, f"_{key}", arguments)  # mmengine builds the loader from this attribute.
        try:
            return build(loop)
        finally:
            setattr(self, f"_{key}", loader_config)

    def build_train_loop(self, loop: Any) -> BaseLoop:
        return self._build_loop("train", super().build_train_loop, loop)

    def build_val_loop(self, loop: Any) -> BaseLoop:
        return self._build_loop("val", super().build_val_loop, loop)

    def build_test_loop(self, loop: Any) -> BaseLoop:
        return self._build_loop("test", super().build_test_loop, loop)

    def build_logger(self, *arguments: Any, **settings: Any) -> MMLogger:
        logger = super().build_logger(*arguments, **settings)
        for handler in logger.handlers:
            if self.cfg.get("brief") and not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.WARNING)
        return logger

    @staticmethod
    def build_dataloader(*arguments: Any, **settings: Any) -> DataLoader:
        return enable_shared_memory_collate(Runner.build_dataloader(*arguments, **settings))

    def dump_config(self) -> None:
        """Write nothing, because `call_hook` writes the resolved config, and replaces no user's file."""

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not torch.cuda.is_available():
            init_cpu_process_group()
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if not self.distributed:  # mmengine would choose the device again, and MPS on a Mac.
            device = choose_device(self.cfg.get("device"))
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)
            return revert_sync_batchnorm(model.to(device))
        if self.cfg.get("device") is not None:
            raise InputError(
                f"device={self.cfg.device!r} is not supported in distributed training, where each rank "
                "has one device. Set CUDA_VISIBLE_DEVICES instead."
            )
        if not torch.cuda.is_available() and model_wrapper_cfg is None:
            return wrap_in_ddp(model, self.cfg.get("find_unused_parameters", False))
        return super().wrap_model(model_wrapper_cfg, model)

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict | None = None) -> None:
        """Include gradient accumulation in the batch size, which mmengine does not."""
        if auto_scale_lr and auto_scale_lr.get("enable"):
            accumulation_steps = self.cfg.optim_wrapper.get("accumulative_counts", 1)
            base_batch_size = auto_scale_lr["base_batch_size"] / accumulation_steps
            auto_scale_lr = {**auto_scale_lr, "base_batch_size": base_batch_size}
        super().scale_lr(optim_wrapper, auto_scale_lr)

    def call_hook(self, fn_name: str, **arguments: Any) -> None:
        if fn_name == "before_train" and self.rank == 0 and self.config_path:
            # Only now, so that a resume whose checkpoint is rejected keeps the run's config.
            write_resolved_config(self.job.config, self.config_path)
        super().call_hook(fn_name, **arguments)
        if fn_name == "after_run":  # Each live worker would delay the exit by 5 seconds.
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                if hasattr(loop, "dataloader"):
                    loop.dataloader._iterator = None

    def _has_metric_based_scheduler(self) -> bool:
        """Return whether a scheduler, such as `ReduceOnPlateauLR`, cannot be replayed without metrics."""
        schedulers = self.param_schedulers or ()
        return any(getattr(scheduler, "need_val_args", False) for scheduler in schedulers)

    def _prepare_resume_state(self, checkpoint: Checkpoint) -> dict:
        """Return the saved weights and optimizer moments, with this run's learning rates and schedule."""
        content = dict(checkpoint.content)
        name = checkpoint.name
        classes = self.cfg.get("classes")
        if "optimizer" not in content or "epoch" not in checkpoint.meta:
            raise InputError(f"{name} holds no optimizer state. Start from it with load_from.")
        if classes and checkpoint.class_names not in (None, list(classes)):
            raise InputError(f"{name} was trained on {checkpoint.class_names}, not {classes}.")
        meta = {**checkpoint.meta, "dataset_meta": self.train_dataloader.dataset.metainfo}
        meta.pop("config", None)  # mmengine would execute it.
        if (self.cfg.get("randomness") or {}).get("seed") is not None:
            meta.pop("seed", None)
        if type(self.train_loop) is EpochBasedTrainLoop:  # The batch size may have changed.
            meta["iter"] = meta["epoch"] * len(self.train_dataloader)

        saved_optimizer = content["optimizer"]
        param_groups = self.optim_wrapper.optimizer.param_groups
        index_map = match_optimizer_parameters(saved_optimizer, param_groups)
        if index_map is None:
            raise InputError(
                f"{name} was trained with another recipe, whose parameter groups differ. "
                "Resume it with the resolved config in its directory."
            )
        moments = {index_map[index]: state for index, state in saved_optimizer["state"].items()}
        if not self._has_metric_based_scheduler():
            content["optimizer"] = {**self.optim_wrapper.state_dict(), "state": moments}
            content.pop("param_schedulers", None)
        return {**content, "meta": meta}

    def resume(self, *arguments: Any, **settings: Any) -> None:
        super().resume(*arguments, **settings)
        restore_subset(self)
        if not (self._has_metric_based_scheduler() or isinstance(self.train_loop, TimedTrainLoop)):
            stepper = SchedulerStepper(self.param_schedulers, len(self.train_dataloader))
            stepper.advance_to_step(self.iter)

    def load_checkpoint(self, filename: WeightsSource, map_location: Any = "cpu", **_: Any) -> dict:
        checkpoint = self.job.weights
        model = unwrap_model(self.model)
        if checkpoint is None or checkpoint.name != filename:
            checkpoint = read_checkpoint(filename)
        self.job = self.job._replace(weights=None)  # This frees their memory.
        if self._resume:
            content = self._prepare_resume_state(checkpoint)
            self.call_hook("after_load_checkpoint", checkpoint=content)
            model.load_state_dict(content["state_dict"])
        else:
            content = checkpoint.content
            is_test = not isinstance(self._train_loop, BaseLoop)
            detector = model.module if isinstance(model, BaseTTAModel) else model
            report = load_weights(detector, checkpoint, self.cfg.get("classes"), exact=is_test)
            self.weight_adaptations = report.adapted
            if not is_test:
                metainfo = getattr(self.train_dataloader.dataset, "metainfo", {})
                classes = metainfo.get("classes", ())
                self.knows_classes = has_weights_for_classes(detector, checkpoint, report, classes)
            self.call_hook("after_load_checkpoint", checkpoint={"state_dict": model.state_dict()})
        self._has_loaded = True
        self.logger.info(f"Load checkpoint from {filename}")
        return content

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict | None = None,
        by_epoch: bool = True,
        backend_args: Any = None,
    ) -> None:
        if "://" in out_dir:
            raise InputError(
                f"out_dir={out_dir} is not supported: atomic saves need a local directory."
            )
        progress = {"epoch": self.epoch, "iter": self.iter}
        progress["epoch" if by_epoch else "iter"] += 1
        metadata = replace(
            self.job.metadata,
            threshold=self.message_hub.get_info(THRESHOLD_KEY),
            nms=self.message_hub.get_info(NMS_KEY),
            options=self.job.metadata.options if save_optimizer else None,
        )
        all_info = self.message_hub.state_dict()["runtime_info"]
        runtime_info = {key: value for key, value in all_info.items() if key != "cfg"}
        hub = {
            "log_scalars": {},
            "runtime_info": runtime_info,
            "resumed_keys": dict.fromkeys(runtime_info, True),
        }
        meta = {
            **progress,
            **(meta or {}),
            "seed": self.seed,
            "experiment_name": self.experiment_name,
            "time": time.strftime("%Y%m%d_%H%M%S"),
            "mmengine_version": mmengine.__version__,
            "dataset_meta": self.train_dataloader.dataset.metainfo,
            METADATA_KEY: serialization.serialize_metadata(self.cfg, metadata),
        }
        state_dict = unwrap_model(self.model).state_dict()
        content: dict[str, Any] = {"meta": meta, "state_dict": state_dict, "message_hub": hub}
        if save_optimizer:
            content["optimizer"] = self.optim_wrapper.state_dict()
        if save_param_scheduler and self.param_schedulers is not None:
            content["param_schedulers"] = [
                scheduler.state_dict() for scheduler in self.param_schedulers
            ]
        self.call_hook("before_save_checkpoint", checkpoint=content)
        if not save_optimizer:
            content.pop("ema_state_dict", None)  # Only resuming needs it.
        serialization.save_checkpoint(content, Path(out_dir, filename))
