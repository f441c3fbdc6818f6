import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw
from torchvision.ops import box_iou

from detr_plugins.visualization.drawing import (
    MASK_FILL_ALPHA,
    draw_boxes,
    get_label_color,
    make_contact_sheet,
)


def test_captions_never_overlap(monkeypatch):
    caption_boxes = []
    draw_rectangle = ImageDraw.ImageDraw.rectangle

    def draw_and_record_rectangle(draw, xyxy, **style):
        if "fill" in style:
            caption_boxes.append(xyxy)
        draw_rectangle(draw, xyxy, **style)

    monkeypatch.setattr(ImageDraw.ImageDraw, "rectangle", draw_and_record_rectangle)
    gray = np.full((200, 300, 3), 128, np.uint8)
    draw_boxes(gray, np.array([[50, 50, 200, 150]] * 8, float), range(8), ["a caption"] * 8)
    ious = box_iou(torch.tensor(caption_boxes), torch.tensor(caption_boxes))
    assert ious.equal(torch.eye(8).to(ious))


def test_contours_separate_adjacent_masks_of_one_class():
    black = np.zeros((100, 100, 3), np.uint8)
    square = np.ones((20, 20), bool)
    masks = [(2, (10, 30, square)), (2, (30, 30, square))]
    color = np.array(get_label_color(2))
    for long_edge, scale in ((None, 1), (300, 3)):
        image = np.asarray(draw_boxes(black, np.empty((0, 4)), [], [], long_edge, masks))
        row = image[40 * scale].astype(int)
        contour_columns = [10 * scale, 30 * scale - 1, 30 * scale, 50 * scale - 1]
        assert np.flatnonzero((row == color).all(1)).tolist() == contour_columns
        assert abs(row[20 * scale] - color * MASK_FILL_ALPHA / 255).max() <= 1
        assert image.any(2).sum() == 800 * scale**2


def test_lines_do_not_cover_small_objects_in_a_large_image():
    black = np.zeros((3000, 3000, 3), np.uint8)
    image = np.asarray(draw_boxes(black, np.array([[100.0, 100, 120, 120]]), [0], ["a"]))
    assert not image[103:118, 103:118].any()


def test_images_of_mixed_aspect_ratios_fill_the_contact_sheet():
    sizes = [(640, 200), (100, 640), (640, 640), (300, 640), (640, 480)]
    images = [PIL.Image.new("RGB", size) for size in sizes]
    assert (np.asarray(make_contact_sheet(images)) == 0).mean() > 0.97
