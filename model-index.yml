# The figures and weights are other people's. `Weights` at openmmlab.com were trained by MMDetection,
# separately from the papers'. `--weights coco` tries `Hub` first, then `Weights`.
Collections:
- Name: DETR
  README: docs/models.md
  Paper:
    Title: End-to-End Object Detection with Transformers
    URL: https://arxiv.org/abs/2005.12872
- Name: Deformable DETR
  README: docs/models.md
  Paper:
    Title: 'Deformable DETR: Deformable Transformers for End-to-End Object Detection'
    URL: https://arxiv.org/abs/2010.04159
- Name: DPT
  README: docs/models.md
  Paper:
    Title: 'DPT: Deformable Patch-based Transformer for Visual Recognition'
    URL: https://arxiv.org/abs/2107.14467
- Name: Anchor DETR
  README: docs/models.md
  Paper:
    Title: 'Anchor DETR: Query Design for Transformer-Based Detector'
    URL: https://arxiv.org/abs/2109.07107
- Name: DAB-DETR
  README: docs/models.md
  Paper:
    Title: 'DAB-DETR: Dynamic Anchor Boxes are Better Queries for DETR'
    URL: https://arxiv.org/abs/2201.12329
- Name: DN-DETR
  README: docs/models.md
  Paper:
    Title: 'DN-DETR: Accelerate DETR Training by Introducing Query DeNoising'
    URL: https://arxiv.org/abs/2203.01305
- Name: DINO
  README: docs/models.md
  Paper:
    Title: 'DINO: DETR with Improved DeNoising Anchor Boxes for End-to-End Object Detection'
    URL: https://arxiv.org/abs/2203.03605
- Name: Mask DINO
  README: docs/models.md
  Paper:
    Title: 'Mask DINO: Towards A Unified Transformer-based Framework for Object Detection and Segmentation'
    URL: https://arxiv.org/abs/2206.02777
- Name: Dynamic DETR
  README: docs/models.md
  Paper:
    Title: 'Dynamic DETR: End-to-End Object Detection with Dynamic Attention'
- Name: RT-DETRv2
  README: docs/models.md
  Paper:
    Title: 'RT-DETRv2: Improved Baseline with Bag-of-Freebies for Real-Time Detection Transformer'
    URL: https://arxiv.org/abs/2407.17140
- Name: D-FINE
  README: docs/models.md
  Paper:
    Title: 'D-FINE: Redefine Regression Task in DETRs as Fine-grained Distribution Refinement'
    URL: https://arxiv.org/abs/2410.13842
- Name: DEIM
  README: docs/models.md
  Paper:
    Title: 'DEIM: DETR with Improved Matching for Fast Convergence'
    URL: https://arxiv.org/abs/2412.04234
- Name: RF-DETR
  README: docs/models.md
  Paper:
    Title: 'RF-DETR: Neural Architecture Search for Real-Time Detection Transformers'
    URL: https://arxiv.org/abs/2511.09554
Models:
- Name: anchor_detr_r50
  In Collection: Anchor DETR
  Config: configs/anchor_detr_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 42.1
  Download page: https://drive.google.com/file/d/1ktLJyw4PGdaXkOn61W537Z67WHcttXDs/view?usp=sharing
- Name: anchor_detr_r50_dc5
  In Collection: Anchor DETR
  Config: configs/anchor_detr_r50_dc5.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 44.3
  Download page: https://drive.google.com/file/d/1lJZWdIlHj6KKmAdU28Y01tTyO0hc6Jxs/view?usp=sharing
- Name: dab_detr_r50
  In Collection: DAB-DETR
  Config: configs/dab_detr_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 42.3
  Weights: https://download.openmmlab.com/mmdetection/v3.0/dab_detr/dab-detr_r50_8xb2-50e_coco/dab-detr_r50_8xb2-50e_coco_20221122_120837-c1035c8c.pth
- Name: deformable_detr_dpt_tiny
  In Collection: DPT
  Config: configs/deformable_detr_dpt_tiny.py
- Name: deformable_detr_r50
  In Collection: Deformable DETR
  Config: configs/deformable_detr_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 44.5
  Weights: https://download.openmmlab.com/mmdetection/v3.0/deformable_detr/deformable-detr_r50_16xb2-50e_coco/deformable-detr_r50_16xb2-50e_coco_20221029_210934-6bc7d21b.pth
  Hub: SenseTime/deformable-detr
  Download page: https://drive.google.com/file/d/1nDWZWHuRwtwGden77NLM9JoWe-YisJnA/view?usp=sharing
- Name: deformable_detr_r50_refine
  In Collection: Deformable DETR
  Config: configs/deformable_detr_r50_refine.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 46.2
  Weights: https://download.openmmlab.com/mmdetection/v3.0/deformable_detr/deformable-detr-refine_r50_16xb2-50e_coco/deformable-detr-refine_r50_16xb2-50e_coco_20221022_225303-844e0f93.pth
  Hub: SenseTime/deformable-detr-with-box-refine
  Download page: https://drive.google.com/file/d/1JYKyRYzUH7uo9eVfDaVCiaIGZb5YTCuI/view?usp=sharing
- Name: deformable_detr_r50_single_scale
  In Collection: Deformable DETR
  Config: configs/deformable_detr_r50_single_scale.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 39.4
  Hub: SenseTime/deformable-detr-single-scale
  Download page: https://drive.google.com/file/d/1WEjQ9_FgfI5sw5OZZ4ix-OKk-IJ_-SDU/view?usp=sharing
- Name: deformable_detr_r50_single_scale_dc5
  In Collection: Deformable DETR
  Config: configs/deformable_detr_r50_single_scale_dc5.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 41.5
  Hub: SenseTime/deformable-detr-single-scale-dc5
  Download page: https://drive.google.com/file/d/1m_TgMjzH7D44fbA-c_jiBZ-xf-odxGdk/view?usp=sharing
- Name: deformable_detr_r50_two_stage
  In Collection: Deformable DETR
  Config: configs/deformable_detr_r50_two_stage.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 46.9
  Weights: https://download.openmmlab.com/mmdetection/v3.0/deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco/deformable-detr-refine-twostage_r50_16xb2-50e_coco_20221021_184714-acc8a5ff.pth
  Hub: SenseTime/deformable-detr-with-box-refine-two-stage
  Download page: https://drive.google.com/file/d/15I03A7hNTpwuLNdfuEmW9_taZMNVssEp/view?usp=sharing
- Name: deim_dfine_l
  In Collection: DEIM
  Config: configs/deim_dfine_l.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 54.7
  Download page: https://drive.google.com/file/d/1PIRf02XkrA2xAD3wEiKE2FaamZgSGTAr/view
- Name: deim_dfine_m
  In Collection: DEIM
  Config: configs/deim_dfine_m.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 52.7
  Download page: https://drive.google.com/file/d/18Lj2a6UN6k_n_UzqnJyiaiLGpDzQQit8/view
- Name: deim_dfine_n
  In Collection: DEIM
  Config: configs/deim_dfine_n.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.0
  Download page: https://drive.google.com/file/d/1ZPEhiU9nhW4M5jLnYOFwTSLQC1Ugf62e/view
- Name: deim_dfine_s
  In Collection: DEIM
  Config: configs/deim_dfine_s.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 49.0
  Download page: https://drive.google.com/file/d/1tB8gVJNrfb6dhFvoHJECKOF5VpkthhfC/view
- Name: deim_dfine_x
  In Collection: DEIM
  Config: configs/deim_dfine_x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 56.5
  Download page: https://drive.google.com/file/d/1dPtbgtGgq1Oa7k_LgH1GXPelg1IVeu0j/view
- Name: detr_dpt_small
  In Collection: DPT
  Config: configs/detr_dpt_small.py
- Name: detr_r101
  In Collection: DETR
  Config: configs/detr_r101.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.5
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r101-2c7b67e5.pth
- Name: detr_r101_dc5
  In Collection: DETR
  Config: configs/detr_r101_dc5.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 44.9
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r101-dc5-a2e86def.pth
- Name: detr_r101_panoptic
  In Collection: DETR
  Config: configs/detr_r101_panoptic.py
  Results:
  - Task: Panoptic Segmentation
    Dataset: COCO
    Metrics:
      PQ: 45.1
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r101-panoptic-40021d53.pth
- Name: detr_r50
  In Collection: DETR
  Config: configs/detr_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 42.0
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r50-e632da11.pth
  Hub: facebook/detr-resnet-50
- Name: detr_r50_dc5
  In Collection: DETR
  Config: configs/detr_r50_dc5.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.3
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r50-dc5-f0fb7ef5.pth
- Name: detr_r50_dc5_panoptic
  In Collection: DETR
  Config: configs/detr_r50_dc5_panoptic.py
  Results:
  - Task: Panoptic Segmentation
    Dataset: COCO
    Metrics:
      PQ: 44.6
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r50-dc5-panoptic-da08f1b1.pth
- Name: detr_r50_panoptic
  In Collection: DETR
  Config: configs/detr_r50_panoptic.py
  Results:
  - Task: Panoptic Segmentation
    Dataset: COCO
    Metrics:
      PQ: 43.4
  Weights: https://dl.fbaipublicfiles.com/detr/detr-r50-panoptic-00ce5173.pth
  Hub: facebook/detr-resnet-50-panoptic
- Name: detr_r50_panoptic_boxes
  In Collection: DETR
  Config: configs/detr_r50_panoptic_boxes.py
- Name: dfine_l
  In Collection: D-FINE
  Config: configs/dfine_l.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 54.0
  Hub: ustc-community/dfine-large-coco
  Weights: https://github.com/Peterande/storage/releases/download/dfinev1.0/dfine_l_coco.pth
- Name: dfine_m
  In Collection: D-FINE
  Config: configs/dfine_m.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 52.3
  Hub: ustc-community/dfine-medium-coco
  Weights: https://github.com/Peterande/storage/releases/download/dfinev1.0/dfine_m_coco.pth
- Name: dfine_n
  In Collection: D-FINE
  Config: configs/dfine_n.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 42.8
  Hub: ustc-community/dfine-nano-coco
  Weights: https://github.com/Peterande/storage/releases/download/dfinev1.0/dfine_n_coco.pth
- Name: dfine_s
  In Collection: D-FINE
  Config: configs/dfine_s.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 48.5
  Hub: ustc-community/dfine-small-coco
  Weights: https://github.com/Peterande/storage/releases/download/dfinev1.0/dfine_s_coco.pth
- Name: dfine_x
  In Collection: D-FINE
  Config: configs/dfine_x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 55.8
  Hub: ustc-community/dfine-xlarge-coco
  Weights: https://github.com/Peterande/storage/releases/download/dfinev1.0/dfine_x_coco.pth
- Name: dino_dpt_tiny
  In Collection: DPT
  Config: configs/dino_dpt_tiny.py
- Name: dino_r50
  In Collection: DINO
  Config: configs/dino_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 49.0
  Weights: https://download.openmmlab.com/mmdetection/v3.0/dino/dino-4scale_r50_8xb2-12e_coco/dino-4scale_r50_8xb2-12e_coco_20221202_182705-55b2bba2.pth
- Name: dn_detr_r50
  In Collection: DN-DETR
  Config: configs/dn_detr_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 44.4
  Download page: https://drive.google.com/drive/folders/1kuwScU8PhN61qQOl5bbiPhKAYbzDHsWs?usp=sharing
- Name: dynamic_detr_r50
  In Collection: Dynamic DETR
  Config: configs/dynamic_detr_r50.py
- Name: mask_dino_r50
  In Collection: Mask DINO
  Config: configs/mask_dino_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 51.7
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 46.3
  Weights: https://github.com/IDEA-Research/detrex-storage/releases/download/maskdino-v0.1.0/maskdino_r50_50ep_300q_hid2048_3sd1_instance_maskenhanced_mask46.3ap_box51.7ap.pth
- Name: mask_dino_r50_panoptic
  In Collection: Mask DINO
  Config: configs/mask_dino_r50_panoptic.py
  Results:
  - Task: Panoptic Segmentation
    Dataset: COCO
    Metrics:
      PQ: 53.0
  Weights: https://github.com/IDEA-Research/detrex-storage/releases/download/maskdino-v0.1.0/maskdino_r50_50ep_300q_hid2048_3sd1_panoptic_pq53.0.pth
- Name: mask_rcnn_dpt_medium
  In Collection: DPT
  Config: configs/mask_rcnn_dpt_medium.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.8
      mask AP: 40.3
  Download page: https://drive.google.com/file/d/1pl8W7WW_MN9N9TxgNZB87FuwEw6pM_n_/view?usp=sharing
- Name: mask_rcnn_dpt_medium_3x
  In Collection: DPT
  Config: configs/mask_rcnn_dpt_medium_3x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 44.3
      mask AP: 40.7
  Download page: https://drive.google.com/file/d/1_m4Huy1sNiwBDKamPhrvo6cLE6JNJ_kY/view?usp=sharing
- Name: mask_rcnn_dpt_small
  In Collection: DPT
  Config: configs/mask_rcnn_dpt_small.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.1
      mask AP: 39.9
  Download page: https://drive.google.com/file/d/17hg0oLhH96nFTc8H9GAoDpX1Qb7oMGGJ/view?usp=sharing
- Name: mask_rcnn_dpt_small_3x
  In Collection: DPT
  Config: configs/mask_rcnn_dpt_small_3x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 44.4
      mask AP: 41.0
  Download page: https://drive.google.com/file/d/1aOLw_rVs-LGCKbcMXZN4ogGIOp0rc-UY/view?usp=sharing
- Name: mask_rcnn_dpt_tiny
  In Collection: DPT
  Config: configs/mask_rcnn_dpt_tiny.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 40.2
      mask AP: 37.7
  Download page: https://drive.google.com/file/d/1jCp5mYqHnNs1Uzrh8uopOyRSw0aVLDQp/view?usp=sharing
- Name: mask_rcnn_dpt_tiny_3x
  In Collection: DPT
  Config: configs/mask_rcnn_dpt_tiny_3x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 42.2
      mask AP: 39.4
  Download page: https://drive.google.com/file/d/1S3_ERb4Ak4ksWPXryXUTV1CEEVAP2BAj/view?usp=sharing
- Name: retinanet_dpt_medium
  In Collection: DPT
  Config: configs/retinanet_dpt_medium.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.3
  Download page: https://drive.google.com/file/d/1AWYLEEZN27sKmkCyV3WEy6mWbp2ar0gI/view?usp=sharing
- Name: retinanet_dpt_medium_3x
  In Collection: DPT
  Config: configs/retinanet_dpt_medium_3x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.7
  Download page: https://drive.google.com/file/d/1AeAq2nCSohMfKp1Q4WUROx0csYLOZaZG/view?usp=sharing
- Name: retinanet_dpt_small
  In Collection: DPT
  Config: configs/retinanet_dpt_small.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 42.5
  Download page: https://drive.google.com/file/d/1iVmK6MTdX8n2A7nS31GHUCaY0wcjhWzS/view?usp=sharing
- Name: retinanet_dpt_small_3x
  In Collection: DPT
  Config: configs/retinanet_dpt_small_3x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 43.3
  Download page: https://drive.google.com/file/d/1PvoQYQC6UklSFavkhwqaSO-2zrYnJYkB/view?usp=sharing
- Name: retinanet_dpt_tiny
  In Collection: DPT
  Config: configs/retinanet_dpt_tiny.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 39.5
  Download page: https://drive.google.com/file/d/1S84hbeVxPjtcmjeOcae5Sn_XYqyagMn3/view?usp=sharing
- Name: retinanet_dpt_tiny_3x
  In Collection: DPT
  Config: configs/retinanet_dpt_tiny_3x.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 41.2
  Download page: https://drive.google.com/file/d/1OdMjRxjGdwqow124ZB-COgEh-AgV8TxH/view?usp=sharing
- Name: rf_detr_large
  In Collection: RF-DETR
  Config: configs/rf_detr_large.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 56.5
  Hub: Roboflow/rf-detr-large
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-large-2026.pth
- Name: rf_detr_medium
  In Collection: RF-DETR
  Config: configs/rf_detr_medium.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 54.7
  Hub: Roboflow/rf-detr-medium
  Weights: https://repo.roboflow.com/rfdetr/medium_coco/checkpoint_best_regular.pth
- Name: rf_detr_nano
  In Collection: RF-DETR
  Config: configs/rf_detr_nano.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 48.4
  Hub: Roboflow/rf-detr-nano
  Weights: https://repo.roboflow.com/rfdetr/nano_coco/checkpoint_best_regular.pth
- Name: rf_detr_seg_large
  In Collection: RF-DETR
  Config: configs/rf_detr_seg_large.py
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 47.1
  Hub: Roboflow/rf-detr-seg-large
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-seg-l-ft.pth
- Name: rf_detr_seg_medium
  In Collection: RF-DETR
  Config: configs/rf_detr_seg_medium.py
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 45.3
  Hub: Roboflow/rf-detr-seg-medium
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-seg-m-ft.pth
- Name: rf_detr_seg_nano
  In Collection: RF-DETR
  Config: configs/rf_detr_seg_nano.py
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 40.3
  Hub: Roboflow/rf-detr-seg-nano
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-seg-n-ft.pth
- Name: rf_detr_seg_small
  In Collection: RF-DETR
  Config: configs/rf_detr_seg_small.py
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 43.1
  Hub: Roboflow/rf-detr-seg-small
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-seg-s-ft.pth
- Name: rf_detr_seg_xlarge
  In Collection: RF-DETR
  Config: configs/rf_detr_seg_xlarge.py
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 48.8
  Hub: Roboflow/rf-detr-seg-xlarge
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-seg-xl-ft.pth
- Name: rf_detr_seg_xxlarge
  In Collection: RF-DETR
  Config: configs/rf_detr_seg_xxlarge.py
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics:
      mask AP: 49.9
  Hub: Roboflow/rf-detr-seg-xxlarge
  Weights: https://repo.roboflow.com/rfdetr/rf-detr-seg-2xl-ft.pth
- Name: rf_detr_small
  In Collection: RF-DETR
  Config: configs/rf_detr_small.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 53.0
  Hub: Roboflow/rf-detr-small
  Weights: https://repo.roboflow.com/rfdetr/small_coco/checkpoint_best_regular.pth
- Name: rtdetr_v2_r101
  In Collection: RT-DETRv2
  Config: configs/rtdetr_v2_r101.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 54.3
  Hub: PekingU/rtdetr_v2_r101vd
  Weights: https://github.com/lyuwenyu/storage/releases/download/v0.1/rtdetrv2_r101vd_6x_coco_from_paddle.pth
- Name: rtdetr_v2_r18
  In Collection: RT-DETRv2
  Config: configs/rtdetr_v2_r18.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 48.1
  Hub: PekingU/rtdetr_v2_r18vd
  Weights: https://github.com/lyuwenyu/storage/releases/download/v0.2/rtdetrv2_r18vd_120e_coco_rerun_48.1.pth
- Name: rtdetr_v2_r34
  In Collection: RT-DETRv2
  Config: configs/rtdetr_v2_r34.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 49.9
  Hub: PekingU/rtdetr_v2_r34vd
  Weights: https://github.com/lyuwenyu/storage/releases/download/v0.1/rtdetrv2_r34vd_120e_coco_ema.pth
- Name: rtdetr_v2_r50
  In Collection: RT-DETRv2
  Config: configs/rtdetr_v2_r50.py
  Results:
  - Task: Object Detection
    Dataset: COCO
    Metrics:
      box AP: 53.4
  Hub: PekingU/rtdetr_v2_r50vd
  Weights: https://github.com/lyuwenyu/storage/releases/download/v0.1/rtdetrv2_r50vd_6x_coco_ema.pth
