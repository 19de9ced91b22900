"""The order in which a run takes its problems."""

import numpy as np


class DataOrder:
    """A fresh shuffle for each epoch. The seed and `position` are its whole state."""

    def __init__(self, size: int, seed: int, position: int = 0) -> None:
        self.size = size
        self.seed = seed
        self.position = position
        self._epoch = -1
        self._shuffle = np.arange(0)

    def take(self, count: int) -> list[int]:
        taken = []
        for position in range(self.position, self.position + count):
            epoch, place = divmod(position, self.size)
            if epoch != self._epoch:
                # NumPy keeps a bit generator's raw stream stable across versions, but not Generator's shuffles.
                keys = np.random.PCG64([self.seed, epoch]).random_raw(self.size)
                self._epoch = epoch
                self._shuffle = np.argsort(keys, kind="stable")
            taken.append(int(self._shuffle[place]))
        self.position += count
        return taken
