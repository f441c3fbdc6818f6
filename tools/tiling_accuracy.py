"""Fine-tune a model on 4×4 mosaics of BCCD's photos, whole or in tiles, for a given CPU time.

The time limit counts this process's CPU time, so other load on the machine does not change it.
Run it with OMP_NUM_THREADS=1.
"""

import argparse
import json
import time
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import PIL.Image

import detr_plugins
from detr_plugins.training import api, timed_loop, validation_subset

GRID_SIZE = 4


def write_mosaics(bccd: Path, directory: Path, split: str, photo_width: int) -> None:
    """Write the split's photos, downscaled, as mosaics. Photos that fill no mosaic are omitted."""
    coco = json.loads((bccd / f"{split}.json").read_text())
    photo_height = photo_width * 3 // 4
    photo_count = GRID_SIZE**2
    groups = [group for group in batched(coco["images"], photo_count) if len(group) == photo_count]
    images = []
    annotations: list[dict] = []
    for image_id, photos in enumerate(groups):
        mosaic = PIL.Image.new("RGB", (GRID_SIZE * photo_width, GRID_SIZE * photo_height))
        for index, photo in enumerate(photos):
            left = index % GRID_SIZE * photo_width
            top = index // GRID_SIZE * photo_height
            with PIL.Image.open(bccd / "images" / Path(photo["file_name"]).name) as pixels:
                mosaic.paste(pixels.resize((photo_width, photo_height)), (left, top))
            scale = photo_width / photo["width"]
            for annotation in coco["annotations"]:
                if annotation["image_id"] == photo["id"]:
                    x, y, width, height = (scale * value for value in annotation["bbox"])
                    annotations.append(
                        {
                            "id": len(annotations) + 1,
                            "image_id": image_id,
                            "category_id": annotation["category_id"],
                            "bbox": [left + x, top + y, width, height],
                        }
                    )
        name = f"{split}_{image_id}.jpg"
        mosaic.save(directory / "images" / name, quality=95)
        images.append(
            {"id": image_id, "file_name": name, "width": mosaic.width, "height": mosaic.height}
        )
    content = {"images": images, "annotations": annotations, "categories": coco["categories"]}
    (directory / f"{split}.json").write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="BCCD, in COCO format")
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--tile", type=int, help="by default, images are whole")
    parser.add_argument("--size", type=int, help="as for train")
    parser.add_argument("--config", help="by default, that of the weights")
    parser.add_argument("--weights", required=True)
    parser.add_argument("--photo-width", type=int, default=320, help="in the mosaic, in pixels")
    parser.add_argument("--minutes", type=float, help="of CPU time")
    parser.add_argument("--epochs", type=int, help="instead of --minutes")
    options = parser.parse_args()

    mosaics = options.out / "mosaics"
    (mosaics / "images").mkdir(parents=True)
    for split in ("train", "val", "test"):
        write_mosaics(options.data, mosaics, split, options.photo_width)
    for module in (api, timed_loop, validation_subset):
        vars(module)["time"] = SimpleNamespace(monotonic=time.process_time)
    detr_plugins.train(
        options.config,
        mosaics,
        options.weights,
        work_dir=options.out / "run",
        minutes=options.minutes,
        size=options.size,
        seed=0,
        epochs=options.epochs,
        tile=options.tile,
    )


if __name__ == "__main__":
    main()
