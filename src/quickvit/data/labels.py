"""Labels are [N] classes; or with several a photo, [N, classes] that are true where a class applies."""

import numpy as np

NO_LABEL = "[]"  # in a table, for a photo to which no class applies; a blank may be one that is not labelled yet


def class_counts(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    return labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels, minlength=classes)


def strata(labels: np.ndarray) -> np.ndarray:
    """One class for each photo, to split and sample by: its rarest label. Those with none make one more class."""
    if labels.ndim == 1:
        return labels
    by_rarity = np.argsort(labels.sum(axis=0), kind="stable")
    return np.where(labels.any(axis=1), by_rarity[labels[:, by_rarity].argmax(axis=1)], labels.shape[1])


def label_text(label: np.ndarray, classes: list[str]) -> str:
    """One photo's, with ; between several."""
    return ";".join(classes[each] for each in (np.flatnonzero(label) if label.ndim else [label]))
