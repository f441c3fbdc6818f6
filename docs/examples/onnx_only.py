"""An exported model, with nothing but ONNX Runtime and Pillow: python onnx_only.py MODEL IMAGE."""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Without it, the import reports to its makers.

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")

resize = about["preparation"][0]
width, height = scale = resize["scale"]  # The real-time models stretch an image to this.
if resize["type"] == "FitInside":
    factor = min(width / image.width, height / image.height)
    width, height = (max(round(side * factor), 1) for side in image.size)
elif resize["type"] != "Resize" or resize.get("keep_ratio"):
    factor = min(max(scale) / max(image.size), min(scale) / min(image.size))
    width, height = (max(round(side * factor), 1) for side in image.size)
pixels = np.asarray(image.resize((width, height), Image.BILINEAR), np.float32)

frame = session.get_inputs()[0].shape[2:]  # numbers, if the export fixed its size
if isinstance(frame[0], str):
    frame = [side + -side % about["pad_to_multiple"] for side in (height, width)]
pixels = np.pad(pixels, [(0, frame[0] - height), (0, frame[1] - width), (0, 0)])

inputs = {"images": pixels.transpose(2, 0, 1)[None], "sizes": np.array([[height, width]])}
boxes, scores, labels = (output[0] for output in session.run(None, inputs)[:3])
boxes *= [image.width / width, image.height / height] * 2
areas, merged = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.zeros(len(boxes), bool)
for place, (box, score, label) in enumerate(zip(boxes, scores, labels, strict=True)):
    if score >= (about["threshold"] or 0.3) and not merged[place]:
        sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
        shared = sides.clip(0).prod(1)
        if about.get("nms"):  # Worse boxes that are nearly this one go.
            merged |= shared > about["nms"] * (areas[place] + areas - shared)
        print(json.dumps([about["classes"][label], float(score), box.tolist()]))
