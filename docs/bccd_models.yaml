# The leaderboard in leaderboard.md. Every run has the same time limit.
- name: RF-DETR Nano
  config: rf_detr_nano
  train: {minutes: 4}
  seeds: [0, 1, 2]

# Both Deformable DETRs have a ResNet-18, 2 + 3 layers and 60 queries, and the same recipe.
- name: Small Deformable DETR
  config: deformable_detr_r50
  train:
    minutes: 4
    size: 192
    options:
      <<: &shared_options
        recipe.fine_tune: true
        validation_loss: false
        model.backbone.depth: 18
        model.backbone.init_cfg.type: PublishedWeights
        model.backbone.init_cfg.checkpoint: timm/resnet18.a1_in1k
        model.neck.in_channels: [128, 256, 512]
      model.transformer.encoder_layers: 2
      model.transformer.decoder_layers: 3
      model.transformer.num_queries: 60
  seeds: [0, 1, 2]

- name: MMDetection's small Deformable DETR
  config: "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py"
  train:
    minutes: 4
    size: 192
    options:
      <<: *shared_options
      model.encoder.num_layers: 2
      model.decoder.num_layers: 3
      model.num_queries: 60
      # Fine-tuning sets these in our model by itself.
      model.encoder.layer_cfg.self_attn_cfg.dropout: 0.0
      model.encoder.layer_cfg.ffn_cfg.ffn_drop: 0.0
      model.decoder.layer_cfg.self_attn_cfg.dropout: 0.0
      model.decoder.layer_cfg.cross_attn_cfg.dropout: 0.0
      model.decoder.layer_cfg.ffn_cfg.ffn_drop: 0.0
      optim_wrapper.paramwise_cfg.custom_keys.cls_branches.lr_mult: 10
  seeds: [0, 1, 2]
