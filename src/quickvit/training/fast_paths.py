"""Two ways to run the same update faster: as a CUDA graph, and with torch.compile. They also work together."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from quickvit.graphs import capture, refusing_to_wait
from quickvit.model.layers import EncoderBlock
from quickvit.model.stem import ConvStem
from quickvit.training.batches import Batch
from quickvit.training.loop import Update, Updater


class GraphedUpdate:
    """The whole update, from the cached bytes to the new weights, as one launch."""

    def __init__(self, update: Update, optimizer: torch.optim.Optimizer, example: Batch, warm_ups: int) -> None:
        """The warm-up changes the weights, so the caller must put them back."""
        # A graph freezes every Python number, so the lr must be a tensor.
        self.batch, self.lr = example.map(torch.clone), torch.zeros((), device=example.frames.device)
        for _ in range(warm_ups):
            update(self.batch, self.lr)

        def recorded() -> Tensor:
            with refusing_to_wait():
                return torch.stack(update(self.batch, self.lr))

        for group in optimizer.param_groups:
            group["capturable"] = True
        try:
            self.graph, self.results = capture(recorded)
        finally:
            for group in optimizer.param_groups:
                group["capturable"] = False

    def __call__(self, batch: Batch, lr: float) -> tuple[Tensor, Tensor]:
        for name, tensor in batch.tensors.items():
            getattr(self.batch, name).copy_(tensor)
        self.lr.fill_(lr)
        self.graph.replay()
        loss, grad_norm = self.results.clone()  # the next replay overwrites them
        return loss, grad_norm


def python_values(objective: object) -> dict[str, object]:
    """The layers' plain attributes. A fast path would freeze one that a forward pass changes, such as a counter."""
    assert isinstance(objective, nn.Module)
    return {
        f"{type(module).__name__}.{name} in {place or 'the objective'}": value
        for place, module in objective.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str)
    }


def compiled(updater: Updater) -> Updater:
    """The compiler fuses small kernels, which saves trips to memory.

    The blocks are compiled one by one. They are alike, so that takes a fraction of the time that the whole model would.
    Blocks that merge or prune are not alike, and are left as they are.
    """
    assert isinstance(updater.objective, nn.Module)
    torch.compiler.reset()  # code for an earlier image size would count against the compiler's limit
    shared = {id(tensor): tensor for tensor in (*updater.objective.parameters(), *updater.objective.buffers())}
    twin = copy.deepcopy(updater.objective, shared)  # the same weights, but validation's model stays uncompiled
    # PyTorch's own random numbers, so that dropout is the same as in a plain update.
    options = {"fallback_random": True}
    for module in twin.modules():
        if isinstance(module, EncoderBlock | ConvStem):
            module.compile(dynamic=False, options=options)
    return replace(updater, objective=twin, augment=torch.compile(updater.augment, dynamic=False))
