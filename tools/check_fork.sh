#!/usr/bin/env bash
# Installs this package beside OneDL's fork of MMDetection, in a new environment, and tests it there.
#
#   tools/check_fork.sh DIRECTORY
set -euo pipefail
directory=$(realpath -m "${1:?usage: check_fork.sh DIRECTORY}")
cd "$(dirname "$0")/.."

python=$directory/bin/python
[ -x "$python" ] || python3 -m venv "$directory"
"$python" -m pip install -q torch torchvision onedl-mmdetection onedl-mmengine onedl-mmcv \
  av defusedxml huggingface_hub jinja2 numba safetensors timm pytest
# The fork owns mmdet/ and mmengine/ under other names, hence --no-deps.
"$python" -m pip install -q --no-deps .
"$directory/bin/detr-plugins" doctor
# The fork's own DINO has a layer of another shape, so its weights fit neither MMDetection's nor ours.
"$python" -m pytest -q -k "not dino" tests/{matching,detectors/test_detector_mmdet_parity.py,acceleration/test_mix_configs.py,test_released.py}
