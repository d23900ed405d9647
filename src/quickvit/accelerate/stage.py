"""A candidate for a stage of a cascade: an image size, with or without merging or pruning."""

from dataclasses import dataclass, replace

from quickvit.checkpoint import Checkpoint


@dataclass(frozen=True)
class Stage:
    image_size: int
    merge_tokens: int = 0
    prune_keep: float = 1.0
    centre: float = 1.0  # share of each side of the photo that it sees

    def of(self, checkpoint: Checkpoint) -> Checkpoint:
        """A model that takes the same pixels as this one, and shrinks them for itself."""
        changed = checkpoint.plain().changed(
            self.image_size, merge_tokens=self.merge_tokens, prune_keep=self.prune_keep
        )
        source_size = checkpoint.preprocessing.view.image_size
        return replace(changed, preprocessing=changed.preprocessing.shrunk_from(source_size, self.centre))

    def __str__(self) -> str:
        reduced = " merged" if self.merge_tokens else " pruned" if self.prune_keep < 1 else ""
        return f"{self.image_size} px{reduced}" + f" of the middle {self.centre:.0%}" * (self.centre < 1)
