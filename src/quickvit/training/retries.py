"""Runs the plain update again with smaller micro-batches whenever the GPU runs out of memory."""

from dataclasses import replace

from torch import Tensor, nn

from quickvit.memory import BatchLimit, copy_to_host
from quickvit.messages import OUT_OF_MEMORY, UserError, is_out_of_memory
from quickvit.training.batches import Batch
from quickvit.training.loop import Updater
from quickvit.training.optimizer import reset_scaler

HALVED = (
    "Out of GPU memory: now running {} photos at a time, and accumulating twice as often. "
    "The effective batch is unchanged."
)


class RetryingUpdate:
    def __init__(self, updater: Updater) -> None:
        self.updater, self.limit = updater, BatchLimit(updater.micro_batch_size, HALVED)
        self.is_first = True

    def __call__(self, batch: Batch, lr: float) -> tuple[Tensor, Tensor]:
        objective, optimizer = self.updater.objective, self.updater.optimizer
        assert isinstance(objective, nn.Module)
        # A step that fails halfway cannot simply be repeated. The first one takes the most new memory, so keep a copy.
        backup = copy_to_host((objective.state_dict(), optimizer.state_dict())) if self.is_first else None
        self.is_first = False

        def attempt(size: int) -> tuple[Tensor, Tensor]:
            self.updater, steps_begun = replace(self.updater, micro_batch_size=size), []
            try:
                with optimizer.register_step_pre_hook(lambda *_: steps_begun.append(True)):
                    return self.updater.update(batch, lr)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                optimizer.zero_grad()
                reset_scaler(self.updater.scaler)
                if steps_begun and not backup:
                    raise UserError(f"{OUT_OF_MEMORY} Then go on with --resume.") from error
                if steps_begun and backup:
                    objective.load_state_dict(backup[0])
                    optimizer.load_state_dict(copy_to_host(backup[1]))
                raise

        return self.limit.run(attempt)
