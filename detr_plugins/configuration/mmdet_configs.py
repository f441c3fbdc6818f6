"""Adapting an MMDetection config to `DetectionJob`."""

from mmengine import Config

from .configs import load_config, uses_set_prediction_detector


def adapt_to_detection_job(source_config: Config) -> Config:
    """Return a copy with our runner, hooks and optimizer wrapper. Its model and data are unchanged."""
    config = load_config(source_config)
    runtime = load_config("_base_/runtime")

    imports = (source_config.get("custom_imports") or {}).get("imports", [])
    imports = [imports] if isinstance(imports, str) else imports
    config.custom_imports = {"imports": list(dict.fromkeys(["detr_plugins", *imports]))}
    config.runner_type = runtime.runner_type
    config.tuned = config.get("tuned", uses_set_prediction_detector(config))

    config.default_hooks = {**runtime.default_hooks, **source_config.get("default_hooks", {})}
    checkpoint_hook = config.default_hooks.checkpoint
    if checkpoint_hook and checkpoint_hook.type == "CheckpointHook":
        checkpoint_hook.type = runtime.default_hooks.checkpoint.type
        checkpoint_hook.setdefault("save_best", "auto")

    if config.optim_wrapper.get("type", "OptimWrapper") == "OptimWrapper":
        config.optim_wrapper.type = runtime.optim_wrapper.type
        config.optim_wrapper.setdefault("constructor", runtime.optim_wrapper.constructor)
    lr_scaling = config.get("auto_scale_lr", {})
    config.auto_scale_lr = {"enable": False, "base_batch_size": 16, **lr_scaling}
    return config
