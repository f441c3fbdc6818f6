"""The authors' RF-DETR as a `Contender`.

rfdetr:       its defaults: fp32 on a CPU, and `predict` on the model itself.
rfdetr tuned: bf16, fused AdamW, our allocator settings, and the predictor of `inference`, compiled by Inductor.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torchvision.transforms.functional import to_pil_image

from detr_plugins.compat.allocators import keep_freed_host_memory
from detr_plugins.detectors.samples import pack_targets
from detr_plugins.ops.precision import autocast, has_native_bf16

from .context import DEVICE, ON_GPU

CLASSES = {"rf_detr_nano": "RFDETRNano"}


class RfdetrContender:
    def __init__(self, contender_name: str, name: str) -> None:
        torch.manual_seed(0)
        self.label, self.tuned = contender_name, contender_name.endswith("tuned")
        model_type = getattr(import_module("rfdetr"), CLASSES[name])
        self.package = model_type(pretrain_weights=None, device=DEVICE.type)
        self.dtype = torch.bfloat16 if self.tuned and has_native_bf16(DEVICE) else torch.float32
        if self.tuned and not ON_GPU:
            keep_freed_host_memory()

    def make_training_step(self, batch: dict) -> Callable:
        settings = import_module("rfdetr.config").TrainConfig(dataset_dir=None)
        build = import_module("rfdetr.models.lwdetr").build_criterion_from_config
        criterion = build(self.package.model_config, settings)[0].train()
        model = self.package.model.model.to(DEVICE).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=self.tuned or None)
        labels, boxes, _, _ = pack_targets(batch["data_samples"])
        ground_truth = [
            {"labels": image_labels.to(DEVICE), "boxes": image_boxes.to(DEVICE)}
            for image_labels, image_boxes in zip(labels, boxes, strict=True)
        ]

        def run_step() -> None:
            optimizer.zero_grad()
            with autocast(DEVICE, self.dtype):
                losses = criterion(
                    model(torch.stack(batch["inputs"]).to(DEVICE) / 255, ground_truth), ground_truth
                )
            weights = criterion.weight_dict
            torch.stack(
                [weights[key] * losses[key] for key in weights.keys() & losses]
            ).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        return run_step

    def make_prediction_step(self, batch: dict) -> Callable:
        images, model = list(map(to_pil_image, batch["inputs"])), self.package
        if self.tuned:
            model = model.inference(
                batch_size=len(images), dtype=self.dtype, compile_backend="inductor"
            )
        return partial(model.predict, images)
