"""Which samples step s trains on: a function of the seed and s, whatever the number of workers.

Each slot of the global batch is a lane. An epoch shuffles runs of consecutive samples, shuffles within each
run, and deals the result to the lanes in long stretches. So a lane reads one run at a time, a batch mixes as
many runs as it has slots, and ranks that own different slots read different bytes.
"""

from functools import lru_cache

import numpy as np

RUN = 32


def training_samples(samples: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The sample number in each slot of the batch of `step`, counted from 0."""
    epochs, positions = np.divmod(step * batch_size + np.arange(batch_size), samples)
    turns, lanes = np.divmod(positions, batch_size)
    lane_length, longer_lanes = divmod(samples, batch_size)
    places = lanes * lane_length + np.minimum(lanes, longer_lanes) + turns
    chosen = np.empty(batch_size, np.int64)
    for epoch in np.unique(epochs):
        chosen[epochs == epoch] = _epoch(samples, seed, int(epoch))[places[epochs == epoch]]
    return chosen


def nth_part(count: int, part: int, parts: int) -> slice:
    """One of `parts` consecutive, near-equal stretches of `count` things."""
    return slice(count * part // parts, count * (part + 1) // parts)


@lru_cache(maxsize=2)
def _epoch(samples: int, seed: int, epoch: int) -> np.ndarray:
    random = np.random.default_rng([seed, epoch])
    runs = random.permutation(-(-samples // RUN))
    order = random.permuted(runs[:, None] * RUN + np.arange(RUN), axis=1).ravel()
    return order[order < samples]
