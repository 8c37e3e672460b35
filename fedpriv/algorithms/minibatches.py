"""The minibatches of local SGD, for a whole block of clients at once.

A client's order is a hash of the round's public key, its id, the epoch and each example's position. It needs
no generator, so it costs a few array operations a block and is the same on every engine and in any block.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import ClientBlock


@dataclass(frozen=True)
class Minibatches:
    """One minibatch for each of the first k clients of a block, padded to a common width."""

    rows: np.ndarray
    """[k, width] rows of the block's arrays. Padding repeats a row of the same client."""
    keys: np.ndarray
    """[k, width] int32, a key for each example's dropout masks."""
    counts: np.ndarray
    """[k] how many of the rows are real."""
    sizes: np.ndarray | None = None
    """[k, width], in a minibatch of groups: the examples in each. `rows` and `keys` are then [k, width, depth],
    where a smaller group repeats its last example, and `counts` counts groups."""

    @property
    def real(self) -> np.ndarray:
        return np.arange(self.rows.shape[1]) < self.counts[:, None]

    @property
    def depth(self) -> int:
        return 1 if self.sizes is None else self.rows.shape[2]

    def part(self, clients: slice, columns: slice) -> "Minibatches":
        counts = np.clip(self.counts[clients] - columns.start, 0, columns.stop - columns.start)
        sizes = None if self.sizes is None else self.sizes[clients, columns]
        return Minibatches(self.rows[clients, columns], self.keys[clients, columns], counts, sizes)


@dataclass(frozen=True)
class Epochs:
    order: np.ndarray
    """The block's clients, largest first, so that those still training at any step come first."""
    steps: list[Minibatches]


def largest_first(sizes: np.ndarray) -> np.ndarray:
    return np.argsort(-sizes, kind="stable")


def client_keys(stream: PublicStream, clients: np.ndarray, counter: int) -> np.ndarray:
    """A uint64 for each client, unrelated to those of other clients and other counters."""
    base = np.uint64((stream.seed() + counter * 0x9E3779B97F4A7C15) % 2**64)
    return _mix64(_mix64(clients.astype(np.uint64) ^ np.uint64(stream.seed())) + base)


def capped(block: ClientBlock, public: PublicStream, most: int | None) -> ClientBlock:
    """With a random `most` of the examples of each client that has more."""
    if most is None or not (block.sizes > most).any():
        return block
    over = np.repeat(block.sizes > most, block.sizes)
    rows = np.where(over, _shuffle(block, public.child("cap"), 0)[0], block.rows)
    return replace(block, sizes=np.minimum(block.sizes, most), rows=rows[_positions(block.sizes) < most])


def shuffled_epochs(
    block: ClientBlock, public: PublicStream, epochs: int, batch_size: int, steps: int | None = None
) -> Epochs:
    """With `steps`, each client goes through as many epochs as those take, and stops there."""
    order = largest_first(block.sizes)
    sizes = block.sizes[order]
    if not sizes.any():
        return Epochs(order, [])
    width = min(batch_size, int(sizes[0]))
    per_epoch = -(-sizes // width)

    # One line for each (step, client) pair, ordered by step.
    ends = per_epoch * epochs if steps is None else (sizes > 0) * steps
    active = np.searchsorted(-ends, -np.arange(ends[0]))
    firsts = np.cumsum(active) - active
    step = np.repeat(np.arange(len(active)), active)
    client = np.arange(len(step)) - firsts[step]
    epoch, batch = np.divmod(step, per_epoch[client])
    counts = np.minimum(width, sizes[client] - batch * width)
    passes = (-(-ends // np.maximum(per_epoch, 1)))[np.argsort(order)]
    rows, keys, starts = _shuffled(block, public.child("batches"), passes)
    first = starts[epoch, order[client]] + batch * width
    slots = first[:, None] + np.minimum(np.arange(width), counts[:, None] - 1)
    rows, keys = rows[slots], keys[slots]
    widths = np.maximum.reduceat(counts, firsts)
    return Epochs(
        order,
        [
            Minibatches(rows[at : at + k, :wide], keys[at : at + k, :wide], counts[at : at + k])
            for at, k, wide in zip(firsts.tolist(), active.tolist(), widths.tolist(), strict=True)
        ],
    )


def _shuffled(
    block: ClientBlock, stream: PublicStream, epochs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows and keys for each client's own number of epochs, and where each [epoch, client] begins in them."""
    taking = epochs > np.arange(epochs.max())[:, None]
    parts = []
    for epoch, some in enumerate(taking):
        own = block if some.all() else block.part(some, block.rows[np.repeat(some, block.sizes)])
        parts.append(_shuffle(own, stream, epoch))
    sizes = taking * block.sizes
    rows, keys = (np.concatenate(each) for each in zip(*parts, strict=True))
    return rows, keys, sizes.cumsum().reshape(sizes.shape) - sizes


def _shuffle(block: ClientBlock, stream: PublicStream, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """`block.rows` with each client's part shuffled, and the examples' keys."""
    sizes, key = block.sizes, client_keys(stream, block.keys, epoch)
    owners = np.repeat(np.arange(len(sizes), dtype=np.uint64) << np.uint64(32), sizes)
    low, high = (np.repeat(half.astype(np.uint32), sizes) for half in (key, key >> np.uint64(32)))
    # Each stage permutes the 32-bit integers, so no two of a client's examples tie.
    hashes = _mix32(_mix32(_positions(sizes).astype(np.uint32) ^ low) + high)
    shuffle = np.argsort(owners | hashes)
    return block.rows[shuffle], _mix32(hashes[shuffle]).view(np.int32)


def _positions(sizes: np.ndarray) -> np.ndarray:
    """Of each example among its client's."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _mix64(value: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def _mix32(value: np.ndarray) -> np.ndarray:
    """The finaliser of MurmurHash3."""
    value = (value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    value = (value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return value ^ (value >> np.uint32(16))
