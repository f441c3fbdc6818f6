"""The models under comparison, each with a training step and a prediction step.

stock:  MMDetection's config with TF32 on, its fastest working setting.
tuned:  stock with bf16, channels-last and fused AdamW, and on a GPU the deformops kernel and compilation.
hooked: stock with AccelerateHook, in bf16 on a GPU.
transformers: its model of the same size, with its defaults.
tuned transformers: that with channels-last and fused AdamW, and in bf16 where the hardware has it.
ours:   the shipped config, with the settings that a full-length run gets; 'ours fp32' has that precision.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from torch import Tensor
from torch.utils._pytree import tree_map_only

from detr_plugins import accelerate
from detr_plugins.acceleration.attention_backends import describe_mmcv_attention
from detr_plugins.acceleration.buckets import ShapeBuckets
from detr_plugins.acceleration.execution_plan import LONG_RUN_STEPS, make_training_plan
from detr_plugins.acceleration.fp32_casts import insert_fp32_casts
from detr_plugins.acceleration.prediction import PlainPrediction
from detr_plugins.acceleration.synthetic_batches import make_synthetic_batch
from detr_plugins.acceleration.tuned_prediction import TunedPrediction
from detr_plugins.acceleration.tuned_step import TunedStep
from detr_plugins.compat.allocators import keep_freed_host_memory
from detr_plugins.compat.logs import suppress_logging
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.detectors.samples import pack_targets
from detr_plugins.ops.precision import autocast, has_native_bf16

from ..toys import make_tiny_config, make_tiny_mmdet_config
from .context import DEVICE, ON_GPU, BenchmarkContext

MMDET_CONFIGS = {
    "deformable_detr_r50": "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
    "deformable_detr_r50_two_stage": "deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py",
    "detr_r50": "detr/detr_r50_8xb2-150e_coco.py",
    "detr_r50_dc5": "detr/detr_r50_8xb2-150e_coco.py",
    "dino_r50": "dino/dino-4scale_r50_8xb2-12e_coco.py",
    "mask_dino_r50": "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py",
    "retinanet_dpt_tiny": "pvt/retinanet_pvt-t_fpn_1x_coco.py",
}


def make_config(context: BenchmarkContext, contender_name: str, name: str) -> Config:
    source = name if contender_name == "ours" else f"mmdet::{MMDET_CONFIGS[name]}"
    if context.is_smoke_test:
        config = (
            make_tiny_config(source, classes=80)
            if contender_name == "ours"
            else make_tiny_mmdet_config(source, classes=80)
        )
    else:
        config = load_config(source)
        config.model = strip_weight_initialization(config.model)
    if contender_name != "ours" and name.endswith("dc5"):
        config.model.backbone.update(strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2))
    return config


def get_contender_label(contender_name: str, deformable: bool = True) -> str:
    """Flag a stock model that runs our kernel, as it does on a GPU without mmcv's compiled ops."""
    uses_plugin_kernel = (
        contender_name == "stock"
        and deformable
        and describe_mmcv_attention(DEVICE.type).startswith("detr-plugins")
    )
    return "stock ON OUR KERNEL" if uses_plugin_kernel else contender_name


def make_batch(
    batch_size: int, size: tuple[int, int], box_count: int, mixed: bool = False, masks: bool = False
) -> dict:
    """With `mixed`, every second image is narrower, so that the batch has padding."""
    narrow_size = size[0], size[1] * 9 // 10
    sizes = [narrow_size if mixed and index % 2 else size for index in range(batch_size)]
    batch = make_synthetic_batch(sizes, [box_count] * batch_size, num_classes=80, with_masks=masks)
    if ON_GPU:
        batch["inputs"] = [image.pin_memory() for image in batch["inputs"]]
    return batch


class Contender:
    """A model and its optimizer. Ours gets the execution plan of a run of `steps` steps."""

    def __init__(
        self, context: BenchmarkContext, contender_name: str, name: str, steps: int = LONG_RUN_STEPS
    ) -> None:
        torch.manual_seed(0)
        self.label = get_contender_label(
            contender_name, deformable=name.startswith(("deformable", "dino", "mask"))
        )
        contender_name, _, precision = contender_name.partition(" ")
        self.name = contender_name
        config = make_config(context, contender_name, name)
        self.model = MODELS.build(config.model)
        self.model.init_weights()
        self.model.to(DEVICE).train()
        torch.backends.cuda.matmul.allow_tf32 = ON_GPU and contender_name != "ours"
        if contender_name == "tuned":
            _tune_mmdet_model(self.model, config)
        elif contender_name == "hooked":
            accelerate(self.model)
        elif contender_name == "ours" and not ON_GPU:
            keep_freed_host_memory()
        precision = "fp32" if contender_name == "stock" else precision or "auto"
        self.plan = make_training_plan(self.model, precision, steps)
        with suppress_logging():
            self.wrapper = build_optim_wrapper(self.model, config.optim_wrapper)
        self.wrapper.dtype = self.plan.dtype

    @cached_property
    def _tuned_step(self) -> TunedStep:
        return TunedStep(self.model, self.plan, self.wrapper)

    def make_training_step(self, batch: dict) -> Callable:
        def run_tuned_step() -> dict[str, float]:
            self._tuned_step.buckets = ShapeBuckets(
                self.plan.grid, self.plan.step_graphs
            )  # as in a new run
            return self._tuned_step(batch)

        def run_eager_step() -> None:
            with autocast(DEVICE, self.plan.dtype):
                losses = self.model(**self.model.data_preprocessor(batch, True), mode="loss")
            self.wrapper.update_params(self.model.parse_losses(losses)[0])

        return run_tuned_step if self.name == "ours" else run_eager_step

    def make_backbone_step(self, size: tuple[int, int]) -> Callable:
        """Return a forward and backward pass at batch size 2, as in RetinaNet."""
        images = torch.randn(2, 3, *size, device=DEVICE)

        def run_step() -> None:
            self.model.zero_grad()
            with autocast(DEVICE, self.plan.dtype):
                feature_maps = self.model.backbone(images)
            torch.stack([level.float().mean() for level in feature_maps]).sum().backward()

        return run_step

    def make_prediction_step(self, batch: dict) -> Callable:
        prediction_type = TunedPrediction if self.name == "ours" else PlainPrediction
        return partial(prediction_type(self.model.eval(), self.plan), batch)


class HuggingFaceContender:
    """A `Contender` from transformers."""

    def __init__(self, context: BenchmarkContext, contender_name: str, name: str) -> None:
        from ..hf_models import build_hf_model

        torch.manual_seed(0)
        self.label = contender_name
        tuned = contender_name.startswith("tuned")
        self.dtype = torch.bfloat16 if tuned and has_native_bf16(DEVICE) else torch.float32
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.model = build_hf_model(name, num_queries=12 if context.is_smoke_test else 300)
        self.model.to(DEVICE, memory_format=self.layout)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=tuned)
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = tuned
        self.model.model.forward = partial(self._forward_in_autocast, self.model.model.forward)

    def _stack_images(self, images: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(images)).to(DEVICE, memory_format=self.layout) / 255

    def _forward_in_autocast(self, forward: Callable, *arguments: Any, **options: Any) -> Any:
        """Return fp32 outputs, as transformers' losses fail in bf16."""
        with autocast(DEVICE, self.dtype):
            outputs = forward(*arguments, **options)
        return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, outputs)

    def train_on_batch(
        self, images: Sequence[Tensor], ground_truth: Sequence[dict[str, Tensor]]
    ) -> None:
        labels = tree_map_only(Tensor, lambda x: x.to(DEVICE), list(ground_truth))
        self.optimizer.zero_grad()
        self.model.train()(self._stack_images(images), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()

    def make_training_step(self, batch: dict) -> Callable:
        labels, boxes, *_ = pack_targets(batch["data_samples"])
        ground_truth = [
            {"class_labels": image_labels, "boxes": image_boxes}
            for image_labels, image_boxes in zip(labels, boxes, strict=True)
        ]
        return partial(self.train_on_batch, batch["inputs"], ground_truth)

    def make_prediction_step(self, batch: dict) -> Callable:
        self.model.eval().to(self.dtype)  # faster than autocast
        del self.model.model.forward

        @torch.inference_mode()
        def predict() -> Tensor:
            outputs = self.model(self._stack_images(batch["inputs"]).to(self.dtype))
            return outputs.logits.sigmoid().flatten(1).topk(300).values.cpu()

        return predict


def _tune_mmdet_model(model: Any, config: Config) -> None:
    insert_fp32_casts(model)
    config.optim_wrapper.optimizer.fused = True
    model.backbone.to(memory_format=torch.channels_last)
    if not ON_GPU:
        return
    from deformops.integrations import mmcv as integration

    integration.patch(model)
    kernel = integration.run_msda

    def run_kernel_in_fp32(
        value: Tensor, shapes: Tensor, starts: Tensor, *samples: Tensor, **options: Any
    ) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            return kernel(
                value.float(), shapes, starts, *(tensor.float() for tensor in samples), **options
            )

    integration.run_msda = run_kernel_in_fp32
    torch.backends.cudnn.benchmark = True
    for module in (model.backbone, *model.encoder.layers):
        module.compile(dynamic=False)
