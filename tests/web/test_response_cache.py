"""Request coalescing in `CachedRead`."""

import asyncio

from stream.web.cache.response_cache import CachedRead


async def test_failed_read_is_shared_and_then_retried():
    outcomes = [OSError("unavailable"), "result"]

    async def read_next_outcome():
        if isinstance(outcome := outcomes.pop(0), OSError):
            raise outcome
        return outcome

    cached_read = CachedRead(read_next_outcome, ttl_s=0)
    errors = await asyncio.gather(cached_read.get(), cached_read.get(), return_exceptions=True)
    assert list(map(str, errors)) == ["unavailable", "unavailable"]
    assert await cached_read.get() == "result"
