"""How torch's CPU threads wait for each other."""

from collections.abc import MutableMapping

# GNU's OpenMP, which torch's Linux builds use, counts turns of a loop. LLVM's and Intel's count milliseconds.
_SHORT_WAITS = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}


def shorten_spinning(variables: MutableMapping[str, str]) -> None:
    """Must precede the import of torch, since OpenMP reads its variables once.

    By default a waiting thread spins for milliseconds before it sleeps. On busy cores it thereby keeps the core
    from the thread that it waits for, at every small operation. A short spin still bridges the pauses on idle ones.
    """
    # Ours would override the user's policy.
    if "OMP_WAIT_POLICY" in variables or "KMP_LIBRARY" in variables:
        return
    for name, value in _SHORT_WAITS.items():
        variables.setdefault(name, value)
