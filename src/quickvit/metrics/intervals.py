"""How far a score on some photos may be from the score on all such photos."""

import math

Z_95 = 1.959964


def wilson_interval(share: float, count: float, z: float = Z_95) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the usual plus or minus, it stays honest near 100% and on few photos."""
    centre = share + z**2 / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    return max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale)


def change_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """The 95% interval of a change in accuracy, when two models are scored on the same photos (Bonett and Price).

    Only the photos that exactly one of them gets right count, so it is far narrower than their own two intervals.
    """
    gain, loss = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = Z_95 * math.sqrt((gain + loss - (gain - loss) ** 2) / (count + 2))
    return max(-1.0, gain - loss - margin), min(1.0, gain - loss + margin)
