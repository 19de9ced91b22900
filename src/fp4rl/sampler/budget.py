"""How many pages each of the cache's pools may grow to."""

from collections.abc import Sequence

from fp4rl.backends import PAGE_TOKENS, PagedCache
from fp4rl.backends.cache import pages_for
from fp4rl.errors import UsageError


class CacheBudget:
    """A pool never shrinks, so each has an assured part that the others leave alone. They share the rest."""

    def __init__(self, cache: PagedCache, memory: int, cache_tokens: int | None) -> None:
        """`memory` is in bytes. `cache_tokens` replaces it."""
        self._pools = cache.pools
        self._memory = memory
        self._cache_tokens = cache_tokens
        self._assured = []
        for pool in cache.pools:
            if cache_tokens is not None:
                pages = 1 + cache_tokens // PAGE_TOKENS
            else:
                pages = memory // len(cache.pools) // pool.page_bytes
                if pool is not cache.pools[-1] and pool.use.ring is not None:
                    # The scratch page, a prefix and one sequence.
                    pages = min(pages, 1 + 2 * pool.use.ring)
            self._assured.append(pages)

    def limit(self, pool: int, pages: Sequence[int]) -> int:
        """`pages` are the present sizes of all pools."""
        if self._cache_tokens is not None:
            return self._assured[pool]
        taken = [
            own.page_bytes * max(held, assured)
            for own, held, assured in zip(self._pools, pages, self._assured, strict=True)
        ]
        return (self._memory - sum(taken) + taken[pool]) // self._pools[pool].page_bytes

    def require_room(self, prefix_tokens: int, own_tokens: int) -> None:
        """Refuses a response that could not run even alone."""
        for pool, assured in zip(self._pools, self._assured, strict=True):
            needed = pool.use.held(pages_for(prefix_tokens)) + pool.use.held(pages_for(own_tokens))
            # One is the scratch page.
            usable = max(assured - 1, 0)
            if needed <= usable:
                continue
            if pool.use.holds_states and self._cache_tokens is None:
                raise UsageError(
                    "free memory does not hold the recurrent states of one prompt and its response."
                )
            shortage = (
                f"holds a cache of {usable * PAGE_TOKENS} tokens, but a response needs {needed * PAGE_TOKENS}"
            )
            if self._cache_tokens is None:
                raise UsageError(f"free memory {shortage}. Lower --max-new-tokens, or use --kv-cache fp8.")
            raise UsageError(f"cache_tokens {shortage}. Raise it.")
