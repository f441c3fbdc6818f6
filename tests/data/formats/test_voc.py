import pytest

from detr_plugins.errors import InputError

from ...support.label_files import load_single_image
from ...support.labeled_data import make_voc_text, read_objects, write_file, write_unique_image


def test_cvat_rotation_attribute_gives_axis_aligned_bounding_box(tmp_path):
    attribute = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    write_unique_image(tmp_path / "a.png")
    write_file(tmp_path / "a.xml", make_voc_text(extra=f"<attributes>{attribute}</attributes>"))
    assert list(read_objects(tmp_path, "test").values()) == [[("dog", (6, 6, 12, 16))]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "e">]><annotation>&e;</annotation>', "entities"),
        (
            "<annotation><object><name>a</name></object></annotation>",
            "object 1: bndbox/xmin is missing",
        ),
    ],
)
def test_invalid_xml_error_names_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_single_image(tmp_path, {"a.xml": text})
