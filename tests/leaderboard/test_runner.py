from unittest.mock import Mock

from detr_plugins.data.splits import DataFolder
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.protocol import describe_protocol
from detr_plugins.leaderboard.runner import measure_entries


def test_cached_row_is_reused_until_weights_config_or_data_change(shapes, tmp_path):
    annotations = DataFolder(shapes).source("val").load()
    protocol = describe_protocol(annotations, "fp32")
    weights_path = tmp_path / "w.pth"
    config_path = tmp_path / "c.py"
    entries = [Entry("a", str(weights_path), str(config_path))]
    measure_row = Mock(return_value={})

    def run_and_count_measurements(protocol):
        list(measure_entries(entries, annotations, protocol, tmp_path, measure_row))
        return measure_row.call_count

    weights_path.write_text("1")
    config_path.write_text("_base_ = 'base.py'")
    (tmp_path / "base.py").write_text("a = 1")
    assert run_and_count_measurements(protocol) == 1
    assert run_and_count_measurements(protocol) == 1
    weights_path.write_text("2")
    assert run_and_count_measurements(protocol) == 2
    (tmp_path / "base.py").write_text("a = 2")
    assert run_and_count_measurements(protocol) == 3
    other_protocol = describe_protocol(DataFolder(shapes).source("train").load(), "fp32")
    assert run_and_count_measurements(other_protocol) == 4
