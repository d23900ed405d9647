"""Token merging (ToMe, arXiv 2210.09461): average the tokens whose keys are most alike."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.model.tokens.gather import take, with_prefix


class Merging(NamedTuple):
    staying: Tensor  # [B, N - R] indices, with the CLS token first
    leaving: Tensor  # [B, R] indices
    partners: Tensor  # [B, R]: the index of the token that each leaving one joins
    shares: Tensor  # [B, N - R, R]: the part of each staying token that each leaving one will make up
    sizes: Tensor  # [B, N - R]: how many patches each staying token will stand for

    def apply(self, tokens: Tensor) -> Tensor:
        """[B, N, D] -> [B, N - R, D]: weighted means, written as a pull on each partner, so that few rows are read."""
        pulls = take(tokens, self.leaving) - take(tokens, self.partners)
        return take(tokens, self.staying) + self.shares.to(tokens.dtype) @ pulls


def plan_merging(keys: Tensor, sizes: Tensor, count: int, prefix: int) -> Merging:
    """`keys` is [B, H, N, D / H]. Each even patch picks its likest odd one, and the `count` best pairs merge."""
    directions = F.normalize(keys.transpose(1, 2).sum(dim=2).float(), dim=-1)  # [B, N, D / H]
    with torch.autocast(keys.device.type, enabled=False):  # bf16 would round all the close pairs to the same likeness
        likeness, likest = (directions[:, prefix + 1 :: 2] @ directions[:, prefix::2].mT).max(dim=-1)
    order = likeness.argsort(dim=1, descending=True)
    merged, unmerged = order[:, :count], order[:, count:].sort(dim=1).values
    leaving, partners = prefix + 1 + 2 * merged, prefix + 2 * likest.gather(1, merged)
    odd = torch.arange(prefix, keys.shape[2], 2, device=keys.device).expand(keys.shape[0], -1)
    staying = with_prefix(torch.cat([prefix + 1 + 2 * unmerged, odd], dim=1), prefix)

    gains = (staying[:, :, None] == partners[:, None, :]) * sizes.gather(1, leaving)[:, None, :]  # [B, N - R, R]
    sizes = sizes.gather(1, staying) + gains.sum(dim=2)
    return Merging(staying, leaving, partners, gains / sizes[..., None], sizes)
