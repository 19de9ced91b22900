"""How the cache's memory is shared among its pools."""

from collections.abc import Sequence

from fp4rl.backends import PAGE_TOKENS, PagedCache
from fp4rl.backends.cache import pages_for
from fp4rl.errors import UsageError

# A state is needed from a response's first token on. Its pages fill slowly, and most responses end before their limit.
_TOKEN_PAGES_IN_USE = 0.5


class CacheBudget:
    """Sizes are in pages, with the scratch page, and there is one for each pool."""

    def __init__(self, cache: PagedCache, memory: int, cache_tokens: int | None) -> None:
        """`memory` is in bytes. `cache_tokens` replaces it for all but recurrent states."""
        self._pools = cache.pools
        self._memory = memory
        self._most_pages = None if cache_tokens is None else 1 + cache_tokens // PAGE_TOKENS
        self._least = [1] * len(cache.pools)
        """With these, each response so far can run alone."""

    def _bytes(self, sizes: Sequence[int]) -> int:
        return sum(pool.page_bytes * pages for pool, pages in zip(self._pools, sizes, strict=True))

    def admit(self, prefix_tokens: int, own_tokens: int) -> None:
        """Refuses a response that could not run even alone."""
        prefix, own = pages_for(prefix_tokens), pages_for(own_tokens)
        needed = [1 + pool.use.held(prefix) + pool.use.held(own) for pool in self._pools]
        least = list(map(max, needed, self._least))
        if self._most_pages is not None and max(needed) > self._most_pages:
            raise UsageError(f"cache_tokens {_shortage(self._most_pages, max(needed))}. Raise it.")
        if self._most_pages is None and (excess := self._bytes(least) - self._memory) > 0:
            usable = least[-1] + -excess // self._pools[-1].page_bytes
            raise UsageError(
                f"free memory {_shortage(usable, least[-1])}. Lower --max-new-tokens, or use --kv-cache fp8."
            )
        self._least = least

    def must_start_over(self, held: Sequence[int]) -> bool:
        """Whether some pools have grown into memory that another now needs. A pool cannot shrink."""
        return self._most_pages is None and self._bytes(list(map(max, held, self._least))) > self._memory

    def is_tight(self, sizes: Sequence[int]) -> bool:
        """Whether pools of these sizes take over half of the memory."""
        return 2 * self._bytes(sizes) > self._memory

    def sizes(self, wanted: Sequence[int], held: Sequence[int]) -> list[int]:
        """What the pools may grow to from their `held` sizes."""
        sizes = list(map(max, held, self._least))
        if self._most_pages is not None:
            return self._sizes_for_tokens(wanted, sizes, self._most_pages)
        spare = self._memory - self._bytes(sizes)
        claims = [
            pool.page_bytes * max(most - size, 0)
            for pool, most, size in zip(self._pools, wanted, sizes, strict=True)
        ]
        weights = [
            claim * (1 if pool.use.holds_states else _TOKEN_PAGES_IN_USE)
            for pool, claim in zip(self._pools, claims, strict=True)
        ]
        for index, pool in enumerate(self._pools):
            if claims[index]:
                share = int(spare * (weights[index] / sum(weights[index:])))
                unclaimed = spare - sum(claims[index + 1 :])
                pages = min(claims[index], max(share, unclaimed)) // pool.page_bytes
                sizes[index] += pages
                spare -= pages * pool.page_bytes
        return sizes

    def _sizes_for_tokens(self, wanted: Sequence[int], least: Sequence[int], most_pages: int) -> list[int]:
        """States take the memory that the tokens' pages leave."""
        left = self._memory - self._bytes(
            [0 if pool.use.holds_states else most_pages for pool in self._pools]
        )
        limits = [
            min(left // pool.page_bytes, most_pages) if pool.use.holds_states else most_pages
            for pool in self._pools
        ]
        return [max(min(most, limit), size) for most, limit, size in zip(wanted, limits, least, strict=True)]


def _shortage(usable: int, needed: int) -> str:
    tokens = [max(pages - 1, 0) * PAGE_TOKENS for pages in (usable, needed)]
    return f"holds a cache of {tokens[0]} tokens, but a response needs {tokens[1]}"
