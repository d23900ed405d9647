"""The models that could learn the original's answers: its own backbone and a smaller one, whole or cut in half.

Photos unlike a backbone's own, such as defects or signs, get little from its top blocks. Everyday photos need them all.
"""

from dataclasses import dataclass, replace

from quickvit.checkpoint import Checkpoint
from quickvit.messages import UserError, notice
from quickvit.model.architecture import SIZES, Architecture
from quickvit.pretrained.sources import load_pretrained

USUAL_STUDENT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
NO_STUDENT = "none"
MIN_SHRINKAGE = 2  # the usual student is tried only for a backbone with this many times its weights


@dataclass(frozen=True)
class Student:
    name: str
    backbone: Checkpoint  # with no head. It takes the original's pixels
    is_original: bool  # it starts with all the original's weights


def load_backbone(original: Checkpoint, name: str | None) -> Checkpoint | None:
    """The one that the user named. Or else the usual one, if that is much smaller and can be fetched."""
    size = _block_weights(original.architecture)
    if name is None:
        if size < MIN_SHRINKAGE * _block_weights(Architecture(224, **SIZES["tiny"])):
            return None
        try:
            if usual := load_pretrained(USUAL_STUDENT):
                usual.build_model()  # which fails if the user has changed the layers
            return usual
        except UserError as error:
            notice(f"Going on without a smaller student, because {error}")
            return None
    backbone = None if name.lower() == NO_STUDENT else load_pretrained(name)
    if backbone and _block_weights(backbone.architecture) >= size:
        raise UserError("that student is no smaller than this model's own backbone. Name a smaller one, or none.")
    return backbone


def make_students(original: Checkpoint, backbone: Checkpoint | None, is_named: bool) -> list[Student]:
    """A backbone that the user named is the only one."""
    sources = {} if backbone and is_named else {"own backbone": original}
    sources |= {"student": backbone} if backbone else {}
    students = []
    for label, source in sources.items():
        whole = source.architecture.depth
        for depth in dict.fromkeys((whole, max(1, whole // 2))):
            name = label if depth == whole else f"{label}, {depth} of {whole} blocks"
            students.append(Student(name, _cut(source, depth, original), source is original and depth == whole))
    return students


def _cut(source: Checkpoint, depth: int, original: Checkpoint) -> Checkpoint:
    """The first blocks of `source`."""
    source = source.plain()
    dropped = ("head.", *(f"blocks.{index}." for index in range(depth, source.architecture.depth)))
    weights = {name: value for name, value in source.model.items() if not name.startswith(dropped)}
    preprocessing = replace(
        original.preprocessing.shrunk_from(original.preprocessing.view.image_size),
        image_size=source.architecture.image_size,
        mean=source.preprocessing.mean,
        std=source.preprocessing.std,
    )
    return Checkpoint(replace(source.architecture, depth=depth), [], preprocessing, weights)


def _block_weights(architecture: Architecture) -> float:
    return architecture.depth * (4 + 2 * architecture.mlp_ratio) * architecture.embed_dim**2
