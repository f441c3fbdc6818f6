import pytest
import torch
from torch.testing import assert_close

from tools.toys import make_tiny_config

from ..support.models import build_model, compute_losses, make_batch, perturb_weights


@pytest.mark.parametrize("name", ["deformable_detr_r50", "dn_detr_r50"])
def test_activation_checkpointing_preserves_gradients(name):
    def compute_gradients(with_cp):
        config = make_tiny_config(name, dropout=0.1)
        config.model.backbone.with_cp = config.model.transformer.with_cp = with_cp
        model = perturb_weights(build_model(config)).train()
        total_loss = sum(compute_losses(model, make_batch()).values())
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.autograd.grad(total_loss, parameters)  # Reentrant checkpointing would raise.

    assert_close(compute_gradients(with_cp=True), compute_gradients(with_cp=False))
