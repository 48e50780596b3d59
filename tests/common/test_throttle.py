import pytest

from stream.common.throttle import Throttle
from tests.support.stage_driver import ManualClock


@pytest.mark.parametrize(
    ("duration_s", "is_idle", "expected_interval_s"),
    [
        pytest.param(0.01, False, 1, id="minimum interval"),
        pytest.param(0.2, False, 10, id="cooldown factor"),
        pytest.param(1, False, 20, id="cap"),
        pytest.param(5, False, 50, id="cap scales with a long run"),
        pytest.param(5, True, 10, id="idle"),
    ],
)
def test_interval_after_a_run_depends_on_its_duration(duration_s, is_idle, expected_interval_s):
    clock = ManualClock()
    throttle = Throttle(min_interval_s=1, cooldown_factor=50, clock=clock)
    assert throttle.is_due()
    with throttle.measure_run():
        clock.advance(duration_s)

    clock.advance(expected_interval_s - 0.1)
    assert not throttle.is_due(is_idle=is_idle)
    clock.advance(0.2)
    assert throttle.is_due(is_idle=is_idle)
