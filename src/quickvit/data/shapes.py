"""Cheap features that say which way a photo's subject faces, and on which side it lies."""

import numpy as np
from PIL import Image

SIDE = 48  # at which photos are described


def describe_both_ways(batch: np.ndarray) -> list[np.ndarray]:
    """Corners, layout and colour columns, each [2, B, features]: of the photos, and of their mirror images."""
    step = max(1, batch.shape[1] // (2 * SIDE))
    small = [
        Image.fromarray(pixels[::step, ::step]).resize((SIDE + 2,) * 2, Image.Resampling.BILINEAR) for pixels in batch
    ]
    colours = np.array(small).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    edges = _pool(_edges(colours), 3)  # [B, 4, 16, 16]
    edges = np.concatenate([edges, edges[:, [0, 1, 3, 2], :, ::-1]])  # a flip swaps the two diagonals
    columns = _columns(colours[:, :, 1:-1, 1:-1])
    kinds = _corners(edges), _pool(edges, 4), np.concatenate([columns, columns[..., ::-1]])
    flat = (kind.reshape(2, len(batch), -1) for kind in kinds)
    return [kind / (np.linalg.norm(kind, axis=2, keepdims=True) + 1e-6) for kind in flat]


def _edges(colours: np.ndarray) -> np.ndarray:
    """[B, 4, SIDE, SIDE]: the strength of vertical, horizontal and the two diagonal edges, in any colour."""
    dx, dy = colours[..., 2:] - colours[..., :-2], colours[:, :, 2:] - colours[:, :, :-2]
    dx, dy = dx[:, :, :-2] + 2 * dx[:, :, 1:-1] + dx[:, :, 2:], dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]  # Sobel
    # Twice the gradient's angle, so that dark on light is the same as light on dark.
    cosine, sine = (dx * dx - dy * dy).sum(axis=1), 2 * (dx * dy).sum(axis=1)
    strength = np.sqrt(np.sqrt(cosine**2 + sine**2)) + 1e-3
    return np.maximum(np.stack([cosine, -cosine, sine, -sine], axis=1), 0) / strength[:, None]


def _corners(edges: np.ndarray) -> np.ndarray:
    """How often each kind of edge lies beside each other kind, wherever in the photo. This tells < from >."""
    counts = []
    for grid, gap in ((edges, 1), (edges, 2), (_pool(edges, 2), 2)):
        side, padded = grid.shape[-1], np.pad(grid, ((0, 0), (0, 0), (0, gap), (gap, gap)))
        for top, left in ((0, 2 * gap), (gap, 0), (gap, gap), (gap, 2 * gap)):
            neighbours = padded[:, :, top : top + side, left : left + side]
            counts.append(grid.reshape(len(grid), 4, -1) @ neighbours.reshape(len(grid), 4, -1).swapaxes(1, 2))
    return np.sqrt(np.stack(counts, axis=1))  # [B, 12, 4, 4]


def _columns(colours: np.ndarray) -> np.ndarray:
    """How far each colour rises above and falls below the photo's mean, in eight columns."""
    cells = _pool(colours, 3)
    cells = np.concatenate([cells, cells - np.roll(cells, 1, axis=1)], axis=1)  # red minus blue, and so on
    cells -= cells.mean(axis=(2, 3), keepdims=True)
    extremes = np.concatenate([cells.max(axis=2), cells.min(axis=2), cells.mean(axis=2)], axis=1)
    return extremes[..., ::2] + extremes[..., 1::2]


def _pool(maps: np.ndarray, size: int) -> np.ndarray:
    rows = np.add.reduce([maps[:, :, start::size] for start in range(size)])
    return np.add.reduce([rows[..., start::size] for start in range(size)])
