"""`Predictor` on the mock GPU."""

import os

import pytest

from ..support.mock_gpu import run_on_mock_gpu

pytestmark = pytest.mark.mock_gpu

DETECTION_BYTES = 300 * 7 * 4  # Each detection is seven floats.


def test_call_reads_back_only_detections_and_exit_ends_the_self_check():
    (result,) = run_on_mock_gpu("H100", [("count_prediction_transfers",)])
    # Graph launches, synchronizations and bytes. A float tensor's range takes three more values.
    assert result["array"] == result["tensor"] == [1, 1, DETECTION_BYTES]
    assert result["floats"] == [1, 2, DETECTION_BYTES + 3 * 4]
    with pytest.raises(ProcessLookupError):
        os.kill(result["check_pid"], 0)
