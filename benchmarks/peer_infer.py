"""The peer in infer.py: a minimal timm script, on the same weights.  usage: peer_infer.py BEST.PTH PHOTO_OR_FOLDER"""

import os
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data import create_transform
from torch.utils.data import DataLoader, Dataset

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


class Photos(Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path], peer: "Peer") -> None:
        self.paths, self.transform = paths, peer.transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


class Peer:
    def __init__(self, weights: Path, compiled: bool = False) -> None:
        saved = torch.load(weights)
        shape, view = saved["architecture"], saved["preprocessing"]
        sizes = {name: shape[name] for name in ("patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio")}
        sizes |= {"num_classes": len(saved["classes"]), "init_values": 1.0 if shape["layer_scale"] else None}
        model = timm.create_model("vit_tiny_patch16_224", img_size=shape["image_size"], weight_init="skip", **sizes)
        model.load_state_dict(saved["model"])
        model.eval().to(DEVICE, DTYPE)
        mode = "reduce-overhead" if DEVICE == "cuda" else None
        self.model = torch.compile(model, mode=mode, dynamic=False) if compiled else model
        self.transform = create_transform(
            view["image_size"],
            interpolation="bicubic",
            crop_pct=view["crop_fraction"] or 1,
            crop_mode="center" if view["crop_fraction"] else "squash",
            mean=view["mean"],
            std=view["std"],
        )

    @torch.inference_mode()
    def score(self, images: torch.Tensor) -> list[list[float]]:
        return self.model(images.to(DEVICE, DTYPE)).softmax(dim=1).tolist()

    def predict_one(self, path: Path) -> list[list[float]]:
        return self.score(Photos([path], self)[0][None])

    def predict_many(self, paths: list[Path], batch_size: int) -> list[list[float]]:
        workers = (
            len(os.sched_getaffinity(0)) if DEVICE == "cuda" else 0
        )  # on a CPU, workers only fight the model for cores
        return [
            row
            for images in DataLoader(Photos(paths, self), batch_size, num_workers=workers)
            for row in self.score(images)
        ]


if __name__ == "__main__":
    peer, path = Peer(Path(sys.argv[1])), Path(sys.argv[2])
    print(
        peer.predict_many(sorted(path.glob("*/*")), 64 if DEVICE == "cuda" else 8)
        if path.is_dir()
        else peer.predict_one(path)
    )
