"""What a scan is asked for, and what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from quickvit.settings import listed

Sample = tuple[str, Any]  # a photo's path, and its class; or with several labels, a tuple of them
SPLITS = ("train", "val", "test")


class ScanOptions(NamedTuple):
    """The settings of these names."""

    exclude: Sequence[str] = ()
    labels: Sequence[str] = ()
    label_column: Sequence[str] = ()
    group: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "ScanOptions":
        exclude, labels, columns, group = map(settings.get, cls._fields)
        return cls(listed(exclude), listed(labels), listed(columns), group)


@dataclass
class Layout:
    classes: list[str]
    splits: dict[str, list[Sample]]  # train, and perhaps val and test
    is_multi_label: bool = False
    groups: list[dict[str, str]] = field(default_factory=list)  # for each kind, such as patients: by a photo's path

    def label_array(self, samples: list[Sample]) -> np.ndarray:
        """[N] classes; or with several labels, [N, classes] that are true where a class applies."""
        if not self.is_multi_label:
            return np.array([label for _, label in samples], np.int64)
        applies = np.zeros((len(samples), len(self.classes)), bool)
        for row, (_, labels) in enumerate(samples):
            applies[row, list(labels)] = True
        return applies
