from itertools import cycle

import pytest

from edgeexit import EdgeExitError
from edgeexit.runtime.executor import SegmentExecutor, measure_median_times
from tests.models import get_colour_bundle


def test_measure_median_times_on_busy_machine_excludes_preempted_runs():
    runs = cycle([[1.0, 61.0], [1.1, 7.2], [9.0, 45.0], [1.2, 58.0], [1.1, 7.0], [1.1, 7.1]])
    assert measure_median_times(lambda: next(runs)) == (1.1, 7.1)


def test_record_trace_without_images_raises():
    with pytest.raises(EdgeExitError, match="None of the images"):
        SegmentExecutor(get_colour_bundle()).record_trace([])
