# A package, so that no dependency's stray `tests` shadows it.
