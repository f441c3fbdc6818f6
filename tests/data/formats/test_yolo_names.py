import pytest

from detr_plugins.errors import InputError

from ...support.label_files import load_single_image


@pytest.mark.parametrize(
    ("texts_by_name", "message"),
    [
        ({"d.yaml": "nc: 2\nnames: [a]"}, "nc is 2"),
        ({"d.yaml": "nc:\nnames: [a]", "a.txt": "3 .5 .5 .1 .1"}, "has 1 classes"),
        ({"d.yaml": "nc: 1000000000"}, "over the limit"),
    ],
)
def test_inconsistent_class_count_is_rejected(texts_by_name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_single_image(tmp_path, texts_by_name)
