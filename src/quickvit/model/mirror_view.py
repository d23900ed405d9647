"""A second view at inference. The model learned from mirrored photos too, and its errors on the two partly cancel."""

from torch import Tensor

from quickvit.model.tokens.dropout import PatchDropoutViT
from quickvit.model.vit import VisionTransformer, Watch, unwatched


class MirrorViT(VisionTransformer):
    """Outside training, it averages the features of the photo and of its mirror image, which doubles its cost."""

    def features(self, images: Tensor, watch: Watch = unwatched) -> Tensor:
        features = super().features(images, watch)
        return features if self.training else (features + super().features(images.flip(3))) / 2


class MirrorPatchDropoutViT(MirrorViT, PatchDropoutViT):
    pass
