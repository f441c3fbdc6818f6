"""The detector class. Each paper is a config of its components."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config
from torch import Tensor

from ..checkpoints.checkpoint_metadata import CheckpointMetadata, parse_metadata
from ..checkpoints.stored_settings import apply_metadata
from ..configuration.allowlist import check_allowlist
from ..configuration.precedence import POSITION_SETTINGS
from ..errors import InputError
from ..heads.box_head import BoxClassHead, Detections
from ..heads.mask_head import AttentionMasks
from ..heads.spec import CLASSIFIER_WEIGHT_KEY, HeadSpec, check_activation, infer_head_spec
from ..layers.activation_checkpointing import replace_reentrant_checkpoints
from ..losses.mask_loss import WholeMaskTerm
from ..losses.set_loss import SetPredictionLoss
from ..matching.prediction_sets import MAIN_SET, PredictionSet
from ..matching.targets import Targets
from ..necks.hybrid_encoder import HybridEncoder
from ..ops.attention import FeatureLevels
from ..structures.detections import OutputOptions
from ..transformers.denoising import DenoisingQueries
from ..transformers.grouped_queries import GroupedQueries
from ..transformers.transformer import DetrTransformer
from ..validation import check_count
from .masks import ImageMasks, get_mask_buffer_shape, get_sample_masks, pack_masks
from .outputs import NetworkOutput, PendingStep
from .samples import (
    attach_detections,
    check_targets,
    get_image_sizes,
    group_by_padded_size,
    pack_targets,
)


def _merge_with_defaults(
    section_name: str, settings: Mapping[str, Any] | None, **defaults: Any
) -> dict[str, Any]:
    """Return `defaults` updated by `settings`, and raise `InputError` for an unknown key."""
    for key in settings or ():
        if key not in defaults and key != "_scope_":
            raise InputError(
                f"The detector's {section_name} has no setting {key}, only {', '.join(defaults)}."
            )
    return {**defaults, **(settings or {})}


def _compute_valid_ratios(images: Tensor, image_sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the unpadded fraction of each image's width and height, as (batch, 1, 4) box factors."""
    padded_size = FeatureLevels.from_sizes([images.shape[2:]], images.device).shapes
    return (image_sizes.to(dtype) / padded_size).flip(1).repeat(1, 2)[:, None]


@MODELS.register_module()
class SetPredictionDetector(BaseDetector):
    """A backbone, a neck, a transformer and a head, trained by bipartite matching.

    A training step is `compute_matching_costs`, the assigner's `solve`, `count_targets` and
    `compute_losses`.

    Args:
        backbone: The config of the module that maps images to feature maps.
        neck: The config of the module that projects the feature maps to the transformer's width.
        transformer: The config of the `DetrTransformer`.
        bbox_head: The config of the head that predicts class logits and boxes.
        loss: The arguments of `SetPredictionLoss`. Its `scoring` defaults to the head's.
        denoising: The config of the denoising queries, which are used only in training.
        mask_head: The config of DETR's panoptic head. It reads the three backbone feature maps
            before the last.
        train_cfg: With `freeze_detector=True`, only the mask head is trained. With
            `freeze_backbone=True`, the backbone's weights and statistics stay as they are.
            `query_groups` limits how many of RF-DETR's query groups are trained.
        test_cfg: `max_per_img` is the maximum number of detections (100). For panoptic output,
            `mask_threshold` is a segment's minimum score (0.85), and `things` lists the labels
            that have instances (the first 80). `panoptic=True` makes a model with instance masks
            predict panoptic segments too.
        data_preprocessor: The config of the module that normalizes and pads each batch.
        init_cfg: mmengine's weight initialization config.
        padding_is_image: Treat padding as image content, as Mask DINO does: it is not masked, and
            boxes are learned relative to the padded input. Outputs are still relative to the
            unpadded image.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict,
        transformer: dict,
        bbox_head: dict,
        loss: dict | None = None,
        denoising: dict | None = None,
        mask_head: dict | None = None,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
        data_preprocessor: dict | None = None,
        init_cfg: dict | None = None,
        padding_is_image: bool = False,
    ) -> None:
        super().__init__(data_preprocessor, init_cfg)
        self.test_cfg = _merge_with_defaults(
            "test_cfg",
            test_cfg,
            max_per_img=100,
            mask_threshold=0.85,
            things=range(80),
            panoptic=False,
        )
        train_cfg = _merge_with_defaults(
            "train_cfg", train_cfg, freeze_detector=False, freeze_backbone=False, query_groups=None
        )
        self.is_frozen = bool(train_cfg["freeze_detector"])
        self.is_backbone_frozen = bool(train_cfg["freeze_backbone"])
        self._max_query_groups = train_cfg["query_groups"]
        self.padding_is_image = padding_is_image
        self._checkpoint_metadata = CheckpointMetadata()  # Set when MMDetection loads weights.
        self._cfg: Config | None = None
        self._head_config = dict(bbox_head)
        self._denoising_config = denoising

        self.backbone = MODELS.build(backbone)
        self.neck = MODELS.build(neck)
        self.transformer: DetrTransformer = MODELS.build(transformer)
        self._build_class_dependent_modules()
        self.criterion: SetPredictionLoss = MODELS.build(
            {"type": "SetPredictionLoss", "scoring": self.bbox_head.scoring, **(loss or {})}
        )
        if self.is_frozen:
            self.requires_grad_(False)
        if self.is_backbone_frozen:
            self.backbone.requires_grad_(False).eval()
        self._limit_query_groups()
        self.mask_head = MODELS.build(mask_head) if mask_head else None
        if mask_head:
            self.criterion.matched_terms.append(WholeMaskTerm())

        self.has_instance_masks = self.transformer.pixel_decoder is not None
        if self.test_cfg["panoptic"] and not self.has_instance_masks:
            raise InputError(
                "test_cfg.panoptic needs a model with instance masks, such as Mask DINO."
            )
        # In a mask model, the backbone's finer feature maps bypass the neck. 0 means that none does.
        has_masks = mask_head or self.has_instance_masks
        self._neck_input_count = len(neck["in_channels"]) if has_masks else 0
        replace_reentrant_checkpoints(self.backbone)
        self._check_pad_size_divisor()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_backbone_frozen:
            self.backbone.eval()
        return self

    def _limit_query_groups(self) -> None:
        if self._max_query_groups is None:
            return
        check_count("train_cfg.query_groups", self._max_query_groups)
        queries = self.transformer.queries
        if not isinstance(queries, GroupedQueries):
            raise InputError(
                f"train_cfg.query_groups needs GroupedQueries, not {type(queries).__name__}."
            )
        queries.limit_trained_groups(self._max_query_groups, self.bbox_head)

    def _check_pad_size_divisor(self) -> None:
        multiple = getattr(self.backbone, "size_multiple", 1)
        divisor = getattr(self.data_preprocessor, "pad_size_divisor", 1)
        if divisor % multiple:
            raise InputError(
                f"For this backbone, pad_size_divisor must be a multiple of {multiple}, not {divisor}."
            )

    def _build_class_dependent_modules(self) -> None:
        """Build the head and the denoising queries, whose shapes depend on the number of classes."""
        transformer = self.transformer
        head_defaults = {
            "width": transformer.width,
            "logit_floor": transformer.logit_floor,
            "copies": transformer.head_copy_count,
        }
        self.bbox_head: BoxClassHead = MODELS.build({**head_defaults, **self._head_config})
        self.denoising: DenoisingQueries | None = None
        if self._denoising_config:
            denoising_defaults = {"width": transformer.width, "num_rows": self.bbox_head.num_logits}
            self.denoising = MODELS.build({**denoising_defaults, **self._denoising_config})

    def apply_head_spec(self, spec: HeadSpec) -> None:
        """Reinitialize the modules whose number of classes or queries differs from that in `spec`."""
        self.test_cfg |= spec.test_cfg
        if spec.num_queries is not None:
            self.transformer.set_query_count(spec.num_queries)
        head = self.bbox_head
        if spec.logit_indices != head.rows.tolist() or spec.num_logits != head.num_logits:
            self._rebuild_class_dependent_modules(spec)
        self._limit_query_groups()

    def _rebuild_class_dependent_modules(self, spec: HeadSpec) -> None:
        old_parameter = next(self.bbox_head.parameters())  # For its device and dtype.
        spec.update_head_config(self._head_config)
        self._build_class_dependent_modules()
        for module in (self.bbox_head, self.denoising):
            if module is not None:
                module.to(old_parameter).requires_grad_(not self.is_frozen).train(self.training)

    def _adapt_to_checkpoint(
        self, state_dict: Mapping[str, Tensor], metadata: CheckpointMetadata
    ) -> None:
        """Adopt a checkpoint's numbers of classes, queries and detections. `cfg` applies the rest."""
        stored_model = metadata.model or {"bbox_head": self._head_config}
        check_activation(stored_model["bbox_head"], self._head_config)
        query_tables = getattr(self.transformer.queries, "query_tables", ())
        spec = infer_head_spec(state_dict, stored_model, None, self.bbox_head.scoring, query_tables)
        check_allowlist({"num_queries": spec.num_queries}, "The checkpoint")
        self.apply_head_spec(spec)
        if "neck" in stored_model:
            self._set_position_numbering(stored_model)
        self._checkpoint_metadata = metadata
        self.cfg = self._cfg

    def _set_position_numbering(self, model: Mapping[str, Any]) -> None:
        """Apply the `neck.by_rows` of a model's config, which the tensors do not show."""
        if isinstance(self.neck, HybridEncoder):
            self.neck.set_position_numbering(model["neck"].get("by_rows", False))

    @property
    def cfg(self) -> Any:
        return self._cfg

    @cfg.setter
    def cfg(self, config: Config | None) -> None:
        """Apply the checkpoint's stored settings to `config` and to the modules.

        MMDetection's APIs set this before or after they load weights, and preprocess images by it.
        """
        self._cfg = config
        if config and self._checkpoint_metadata.model:
            model = apply_metadata(config, self._checkpoint_metadata)
            device = self.bbox_head.rows.device
            self.data_preprocessor = MODELS.build(model.data_preprocessor).to(device)
            self.test_cfg |= model.get("test_cfg") or {}
            for name in model.transformer.get("positions", {}).keys() & POSITION_SETTINGS:
                setattr(self.transformer.positions, name, model.transformer.positions[name])
            self._set_position_numbering(model)
        elif config:
            self._set_position_numbering(config.model)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict, *args: Any
    ) -> None:
        """Adapt to the weights, or raise. MMDetection only logs a mismatch, and keeps random weights."""
        weights = {key.removeprefix(prefix): value for key, value in state_dict.items()}
        if CLASSIFIER_WEIGHT_KEY in weights:
            # In training, the data set defines the classes, and an optimizer references the head.
            if not self.is_init:
                self._adapt_to_checkpoint(weights, parse_metadata(metadata))
        elif not all(
            key.startswith(("backbone.", "neck.")) or key in self.state_dict() for key in weights
        ):
            raise ValueError(
                "These weights are in another project's layout. Load them with "
                "detr_plugins.load_weights, or rewrite them with `detr-plugins convert`."
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    # Methods on tensors

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.neck(self.backbone(batch_inputs)[-self._neck_input_count :])

    def forward_network(
        self,
        images: Tensor,
        image_sizes: Tensor | None,
        targets: Targets | None = None,
        last_only: bool = False,
    ) -> NetworkOutput:
        """Run the backbone, the neck, the transformer and the heads.

        Args:
            images: The normalized (batch, 3, height, width) input.
            image_sizes: The (batch, 2) unpadded heights and widths, or None without padding.
            targets: The ground truth from which any denoising queries are made.
            last_only: Predict from the last decoder layer only.
        """
        backbone_maps = self.backbone(images)
        lateral_maps = backbone_maps[: -self._neck_input_count]
        neck_maps = self.neck(backbone_maps[-self._neck_input_count :])
        noised_queries = self.denoising(targets) if self.denoising and targets is not None else None
        valid_sizes = None if self.padding_is_image else image_sizes
        decoded = self.transformer(
            neck_maps, images.shape[2:], valid_sizes, self.bbox_head, noised_queries, lateral_maps
        )
        layout = decoded.initial_queries.layout
        sets = layout.split(self.bbox_head.predict_sets(decoded, last_only), decoded.proposals)
        if self.mask_head is not None:
            hidden_states = decoded.layers[-1].content[None, :, layout.denoising_count :]
            feature_maps = (*backbone_maps, neck_maps[-1])
            masks = AttentionMasks(self.mask_head, hidden_states, decoded.memory, feature_maps)
            sets[MAIN_SET] = sets[MAIN_SET]._replace(masks=masks)
        return NetworkOutput(sets, decoded)

    def _compute_outputs(
        self, images: Tensor, image_sizes: Tensor | None, last_only: bool = False
    ) -> NetworkOutput:
        """Run `forward_network`, and make the main set's boxes relative to the unpadded image."""
        output = self.forward_network(images, image_sizes, last_only=last_only)
        if self.padding_is_image and image_sizes is not None:
            boxes = output.boxes / _compute_valid_ratios(images, image_sizes, output.boxes.dtype)
            output.sets[MAIN_SET] = output.main._replace(boxes=boxes)
        return output

    def detect(
        self, images: Tensor, image_sizes: Tensor | None
    ) -> tuple[Detections, NetworkOutput]:
        """Return the `max_per_img` best detections of each image, and the network's output."""
        output = self._compute_outputs(images, image_sizes, last_only=True)
        max_detections = self.test_cfg["max_per_img"]
        detections = self.bbox_head.detect(output.logits[-1], output.boxes[-1], max_detections)
        return detections, output

    def count_targets(self, targets: Targets, matches: Tensor) -> Tensor:
        """Return this rank's counts for each matching scheme, and then for any denoising queries."""
        counts = self.criterion.count_pairs(targets, matches)
        if self.denoising is None:
            return counts
        return torch.cat([counts, self.denoising.count_positives(targets)[None]])

    def compute_matching_costs(
        self, images: Tensor, image_sizes: Tensor | None, targets: Targets
    ) -> PendingStep:
        """Run the network, and return its output with the cost matrices for the assigner."""
        targets = targets._replace(labels=self.bbox_head.rows[targets.labels])
        if self.padding_is_image and image_sizes is not None:
            valid_ratios = _compute_valid_ratios(images, image_sizes, targets.boxes.dtype)
            targets = targets._replace(boxes=targets.boxes * valid_ratios)
        output = self.forward_network(images, image_sizes, targets if self.training else None)
        return PendingStep(output, targets, self.criterion.compute_costs(output.sets, targets))

    def compute_losses(
        self, step: PendingStep, matches: Tensor, mean_counts: Tensor
    ) -> dict[str, Tensor]:
        """Return the losses. `mean_counts` are those of `count_targets`, averaged over the ranks."""
        normalizers = mean_counts.clamp(min=1)
        if self.denoising is not None:
            normalizers[-1] = self.denoising.compute_normalizer(
                step.targets, mean_counts[0], mean_counts[-1]
            )
        return self.criterion.compute_losses(step.output.sets, step.targets, matches, normalizers)

    # Methods on data samples

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> Any:
        image_sizes = get_image_sizes(batch_data_samples, batch_inputs)
        output = self._compute_outputs(batch_inputs, image_sizes)
        # mmengine counts FLOPs by tracing, which can only return tensors.
        return (output.logits, output.boxes) if torch.jit.is_tracing() else output

    def _prepare_targets(self, images: Tensor, samples: Sequence[DetDataSample]) -> Targets:
        targets = pack_targets(samples)
        check_targets(targets, samples, self.bbox_head.num_classes)
        targets = targets._replace(boxes=targets.boxes.to(images.dtype))
        if self.has_instance_masks or self.mask_head is not None:
            buffer_shape = get_mask_buffer_shape(images, targets.labels.shape[1])
            mask_buffer = images.new_empty(buffer_shape, dtype=torch.uint8)
            targets = targets._replace(masks=pack_masks(get_sample_masks(samples), mask_buffer))
        return targets

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        targets = self._prepare_targets(batch_inputs, batch_data_samples)
        image_sizes = get_image_sizes(batch_data_samples, batch_inputs)
        step = self.compute_matching_costs(batch_inputs, image_sizes, targets)
        matches = self.criterion.assigner.solve(step.costs, targets.valid.sum(1))
        mean_counts = self.criterion.average_over_ranks(self.count_targets(targets, matches))
        return self.compute_losses(step, matches, mean_counts)

    def test_step(self, data: Any, output: OutputOptions | None = None) -> list[DetDataSample]:
        data = self.data_preprocessor(data, False)
        return self.predict(data["inputs"], data["data_samples"], output=output)

    def predict(
        self,
        batch_inputs: Tensor,
        batch_data_samples: list[DetDataSample],
        rescale: bool = True,
        output: OutputOptions | None = None,
    ) -> list[DetDataSample]:
        """Predict in groups of equal padded size, so that no result depends on the batch."""
        for (height, width), indices in group_by_padded_size(batch_data_samples).items():
            samples = [batch_data_samples[index] for index in indices]
            images = batch_inputs[indices, :, :height, :width]
            detections, network_output = self.detect(images, get_image_sizes(samples, images))
            self.attach_results(
                detections, network_output.main, samples, (height, width), rescale, output
            )
        return batch_data_samples

    def attach_results(
        self,
        detections: Detections,
        main_set: PredictionSet | None,
        samples: Sequence[DetDataSample],
        padded_size: Sequence[int],
        rescale: bool = True,
        output: OutputOptions | None = None,
    ) -> None:
        """Store a batch's `detections` in its `samples`, with any masks from `main_set`."""
        attach_detections(detections, samples, rescale)
        if main_set is None or main_set.masks is None:
            return
        logit_indices = self.bbox_head.rows
        threshold = self.test_cfg["mask_threshold"]
        is_panoptic = self.test_cfg["panoptic"]
        is_thing = self.get_thing_mask()
        for index, (sample, logits) in enumerate(zip(samples, main_set.logits[-1], strict=True)):
            compute_logits = partial(main_set.masks.compute_logits, image=index)
            masks = ImageMasks(sample, compute_logits, padded_size, rescale)
            if self.mask_head is not None:
                masks.attach_segments_by_logit(logits, logit_indices, is_thing, threshold)
                continue
            is_instance = is_thing | (not is_panoptic)
            rescore_by_mask = self.bbox_head.weighs_by_masks
            masks.attach_instances(is_instance, rescore_by_mask, output or OutputOptions())
            if is_panoptic:
                masks.attach_segments_by_score(logits[:, logit_indices], is_thing, threshold)

    def get_thing_mask(self) -> Tensor:
        """Return a (num_classes,) boolean tensor that is true for the labels in `test_cfg.things`."""
        thing_labels = set(self.test_cfg["things"])
        is_thing = [label in thing_labels for label in range(self.bbox_head.num_classes)]
        return torch.tensor(is_thing, device=self.bbox_head.rows.device)
