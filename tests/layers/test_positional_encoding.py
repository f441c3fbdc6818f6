from ..support.models import build_with_overrides, compute_losses, make_batch, perturb_weights


def test_learned_positions_train_on_feature_maps_larger_than_their_embeddings():
    overrides = {"transformer.positions": {"type": "LearnedPositions", "cells": 3}}
    model = perturb_weights(build_with_overrides("detr_r50", overrides))
    sum(compute_losses(model, make_batch()).values()).backward()  # The feature map is 3×4.
    assert model.transformer.positions.columns.grad.abs().sum(1).all()
