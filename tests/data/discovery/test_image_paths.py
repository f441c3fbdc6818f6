"""Resolving the `file_name` of a COCO image."""

from ...support.labeled_data import (
    DOG,
    make_coco_text,
    read_objects,
    write_file,
    write_unique_image,
)


def test_coco_file_name_with_a_literal_backslash_is_found(tmp_path):
    image = write_unique_image(tmp_path / "images/left\\cam.png")
    write_unique_image(tmp_path / "images/cam.png")
    write_file(tmp_path / "annotations.json", make_coco_text({image.name: [DOG]}))
    assert read_objects(tmp_path, "test") == {image: [DOG]}
