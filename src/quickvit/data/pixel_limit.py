"""Our limit on a photo's size. Pillow's own is lower, refuses phone photos, and belongs to the whole process."""

import threading
from collections.abc import Callable

from PIL import Image

MAX_PIXELS = 300_000_000

_lock = threading.RLock()


def past_pillows_limit[T](work: Callable[[], T]) -> T:
    """If Pillow refuses the work, its limit is raised for one more try, and then put back."""
    try:
        return work()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # a program may make warnings into errors
        with _lock:
            theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            try:
                return work()
            finally:
                Image.MAX_IMAGE_PIXELS = theirs
