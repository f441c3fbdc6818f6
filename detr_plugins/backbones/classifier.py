"""DPT as an image classifier, with the methods that timm's trainer calls."""

from typing import Any

import torch
from torch import Tensor, nn

from .depatch_pvt import EMBED_DIMS, DePatchPVT


class DePatchPVTClassifier(nn.Module):
    """`DePatchPVT` with a class token and a linear classifier.

    Args:
        num_classes: The number of classes. With 0, the output is the pooled features.
        drop_rate: The dropout probability before the classifier.
        global_pool: 'token', 'avg', 'max', or '' to keep every token.
        **backbone_settings: The arguments of `DePatchPVT`.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        drop_rate: float = 0.0,
        global_pool: str = "token",
        **backbone_settings: Any,
    ) -> None:
        super().__init__()
        self.num_features = self.head_hidden_size = EMBED_DIMS[-1]
        self.backbone = DePatchPVT(**backbone_settings)
        self.class_token = nn.Parameter(torch.empty(1, 1, self.num_features))
        nn.init.trunc_normal_(self.class_token, std=0.02)
        self.norm = nn.LayerNorm(self.num_features, eps=1e-6)
        self.dropout = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes, global_pool)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.set_grad_checkpointing(enable)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier. `global_pool=None` keeps the current pooling."""
        if global_pool is not None:
            if global_pool not in ("token", "avg", "max", ""):
                raise ValueError(
                    f"global_pool must be 'token', 'avg', 'max' or '', not {global_pool!r}."
                )
            self.global_pool = global_pool
        self.num_classes = num_classes
        self.head: nn.Module = nn.Identity()
        if num_classes:
            self.head = nn.Linear(self.num_features, num_classes).to(self.class_token)
            nn.init.trunc_normal_(self.head.weight, std=0.02)
            nn.init.zeros_(self.head.bias)

    def get_classifier(self) -> nn.Module:
        return self.head

    def no_weight_decay(self) -> set[str]:
        return {"class_token"}

    def forward_features(self, images: Tensor) -> Tensor:
        """Return (batch, 1 + patches, embed_dim) tokens, the class token first."""
        *early_stages, last_stage = self.backbone.stages
        x = images
        for stage in early_stages:
            x = stage(x)
        return self.norm(last_stage(x, self.class_token))

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        if self.global_pool == "token":
            tokens = tokens[:, 0]
        elif self.global_pool == "avg":
            tokens = tokens[:, 1:].mean(1)
        elif self.global_pool == "max":
            tokens = tokens[:, 1:].amax(1)
        features = self.dropout(tokens)
        return features if pre_logits else self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))
