from random import Random

from stream.common.backoff import ExponentialBackoff


def test_delay_doubles_and_stays_within_maximum_including_jitter():
    backoff = ExponentialBackoff(initial_delay_s=1, max_delay_s=5, rng=Random(0))
    base_delays_s = [1, 2, *[4] * 2_000]
    jitter_factors = [backoff.record_failure() / base_delay_s for base_delay_s in base_delays_s]
    assert 1 <= min(jitter_factors) < 1.01
    assert 1.24 < max(jitter_factors) <= 1.25
    assert backoff.failure_count == len(base_delays_s)


def test_reset_restores_initial_delay():
    backoff = ExponentialBackoff(initial_delay_s=1, max_delay_s=60, rng=Random(0))
    for _ in range(5):
        backoff.record_failure()
    backoff.reset()
    assert backoff.failure_count == 0
    assert 1 <= backoff.record_failure() <= 1.25
