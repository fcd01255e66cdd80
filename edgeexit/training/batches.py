"""Batches of images. A step's batch depends only on the seed, so a resumed run is the same."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeexit.bundle.manifest import Input
from edgeexit.data.datasets import Examples
from edgeexit.progress import track_progress
from edgeexit.runtime.preprocess import resize_into
from edgeexit.training.augment import Augmentation, augment_into
from edgeexit.training.recipe import Schedule

_THREAD_COUNT = min(8, os.cpu_count() or 1)


class BalancedSampler:
    """Draws indices in shuffled epochs, in which rare classes repeat."""

    def __init__(self, targets: NDArray[Any], schedule: Schedule, seed: Sequence[int]) -> None:
        batch_size = schedule.batch_size
        self._batch_size, self._seed = batch_size, seed
        sorted_indices = np.argsort(targets, kind="stable")
        counts = np.unique(targets, return_counts=True)[1]
        self._classes = np.split(sorted_indices, counts.cumsum()[:-1])
        weights = counts**schedule.class_size_power
        self._quotas = np.ceil(weights / weights.sum() * max(len(targets), batch_size)).astype(int)
        self._get_epoch = lru_cache(maxsize=1)(self._shuffle_epoch)

    def get_batch_indices(self, step: int) -> NDArray[Any]:
        epoch, index = divmod(step, int(self._quotas.sum()) // self._batch_size)
        return self._get_epoch(epoch)[index * self._batch_size :][: self._batch_size]

    def _shuffle_epoch(self, epoch: int) -> NDArray[Any]:
        rng = np.random.default_rng([*self._seed, epoch])
        drawn = [
            np.resize(rng.permutation(members), quota)
            for members, quota in zip(self._classes, self._quotas, strict=True)
        ]
        return rng.permutation(np.concatenate(drawn))


class ImageBatcher:
    """Turns examples into uint8 tensors of one size."""

    def __init__(
        self, examples: Examples, size: int, channels: int, device: torch.device, crop: float = 1.0
    ) -> None:
        self._select_region = Input("", size, size, 3, crop=crop).select_region
        self._examples, self._shape, self._device = examples, (size, size, channels), device

    def create_batch(
        self,
        indices: NDArray[Any],
        augmentation: Augmentation | None = None,
        seed: Sequence[int] = (),
    ) -> Tensor:
        """Return the images as a device preprocesses them, or with `augmentation`."""
        batch = np.empty((len(indices), *self._shape), np.uint8)

        def fill_rows(first: int) -> None:
            for row in range(first, len(indices), _THREAD_COUNT):
                image = self._select_region(self._examples.images[indices[row]])
                if augmentation:
                    augment_into(
                        image, batch[row], augmentation, np.random.default_rng([*seed, row])
                    )
                else:
                    resize_into(image, batch[row])

        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            list(pool.map(fill_rows, range(_THREAD_COUNT)))
        return torch.from_numpy(batch).to(self._device)

    def _split_chunks(self, indices: NDArray[Any]) -> list[NDArray[Any]]:
        """Split `indices` into batches that stay in a processor's cache."""
        pixels = 400_000 if self._device.type == "cpu" else 4_000_000
        per_chunk = max(1, pixels // self._shape[0] ** 2)
        return np.array_split(indices, math.ceil(len(indices) / per_chunk))

    def iterate_batches(
        self,
        indices: NDArray[Any],
        title: str,
        augmentation: Augmentation | None = None,
        seed: int = 0,
    ) -> Iterator[Tensor]:
        """Yield the images in order, under a progress bar."""
        chunks = self._split_chunks(indices)
        for number, chunk in enumerate(track_progress(chunks, title, len(chunks))):
            yield self.create_batch(chunk, augmentation, (seed, number))
