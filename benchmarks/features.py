"""What audit.py and threshold.py share: photos that go through the backbone once, and are then labelled many ways."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from peers import RUNTIME
from torch import Tensor

from quickvit.audit.command import BACKBONE, GRID_SIZE
from quickvit.audit.readings import read_photos
from quickvit.data.cache import Cache, Photos
from quickvit.data.leaks import Found
from quickvit.data.preprocess import View
from quickvit.data.seen import SeenPhotos
from quickvit.pretrained.sources import load_pretrained
from quickvit.settings import DataSettings


@dataclass(frozen=True)
class Features:
    sets: list[Tensor]  # as `audit` reads them; the first is what `probe` reads
    photos: Photos
    cache: Cache

    @classmethod
    def of(cls, paths: list[Path]) -> "Features":
        backbone = load_pretrained(BACKBONE)
        assert backbone
        size = GRID_SIZE * backbone.architecture.patch_size
        cache = Cache(DataSettings(".", 0.2, False, str(Path(tempfile.gettempdir(), "quickvit-benchmark")), 2, None))
        photos, _ = cache.photos(str(paths[0]), list(map(str, paths)), View(size, None))
        return cls(read_photos(backbone.at_size(size), [photos], RUNTIME).feature_sets, photos, cache)

    def families(self, labels: np.ndarray) -> np.ndarray:
        return Found.relate([self.photos], labels, [], self.cache, SeenPhotos()).groups
