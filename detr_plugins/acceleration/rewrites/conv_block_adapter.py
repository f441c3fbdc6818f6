"""One interface to this package's convolutional blocks and timm's, for rewriting them."""

from typing import NamedTuple

from torch import nn

from ...backbones.hgnet import ScalarAffine
from ...layers.conv_blocks import ConvNorm

_TIMM_BLOCK_PATH = "timm.models.hgnet.ConvBNAct"  # Not the class, because timm is slow to import.


class ConvBlock(NamedTuple):
    """A convolution, a norm, an activation and, in HGNet, an optional `ScalarAffine`."""

    module: nn.Module
    norm_name: str
    activation_name: str

    @classmethod
    def from_module(cls, module: nn.Module) -> "ConvBlock | None":
        """Return None for any other type, even a subclass, whose forward pass may differ."""
        module_type = type(module)
        if module_type is ConvNorm:
            return cls(module, "norm", "activation")
        if f"{module_type.__module__}.{module_type.__name__}" == _TIMM_BLOCK_PATH:
            return cls(module, "bn", "act")
        return None

    @property
    def norm(self) -> nn.Module:
        return getattr(self.module, self.norm_name)

    @property
    def activation(self) -> nn.Module:
        return getattr(self.module, self.activation_name)

    def pop_norm(self) -> nn.Module:
        """Return the norm, and replace it in the block by an identity."""
        norm = self.norm
        setattr(self.module, self.norm_name, nn.Identity())
        return norm

    def pop_activation_and_affine(self) -> tuple[nn.Module, ScalarAffine | None]:
        """Return the layers after the norm, and replace them in the block by identities."""
        activation = self.activation
        setattr(self.module, self.activation_name, nn.Identity())
        affine = getattr(self.module, "lab", None)
        if not isinstance(affine, ScalarAffine):
            return activation, None
        self.module.lab = nn.Identity()
        return activation, affine
