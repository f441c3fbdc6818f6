"""Encoded test images."""

import io

import PIL.Image


def encode_png(rgb):
    buffer = io.BytesIO()
    PIL.Image.fromarray(rgb).save(buffer, "PNG")
    return buffer.getvalue()
