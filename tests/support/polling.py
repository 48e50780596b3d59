"""Wait for the effects of other threads and processes."""

import time

from stream.errors import FunnelstreamError


def wait_until(condition, description=None, *, timeout_s=60, poll_interval_s=0.1):
    """Call `condition` until it is met, and return its result.

    `condition` is either a predicate, met when its result is truthy, or a function of assertions, met when it
    returns None. A predicate must therefore not use None for "not yet". `AssertionError` and
    `FunnelstreamError` count as "not yet"; any other exception propagates at once.

    After `timeout_s`, raise `AssertionError` with `description` (by default the name of `condition`) and the
    last result or error.
    """
    deadline_s = time.monotonic() + timeout_s
    while True:
        result, last_error = None, None
        try:
            result = condition()
        except (AssertionError, FunnelstreamError) as error:
            last_error = error
        else:
            if result is None or result:
                return result
        if time.monotonic() > deadline_s:
            awaited = description or getattr(condition, "__qualname__", repr(condition))
            outcome = f"last error: {last_error}" if last_error else f"last result: {result!r}"
            raise AssertionError(
                f"timed out after {timeout_s} s waiting for {awaited}; {outcome}"
            ) from last_error
        time.sleep(poll_interval_s)
