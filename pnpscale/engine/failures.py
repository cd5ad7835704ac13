"""Failures that the user can put right, told with the fix and with what is left of the run."""

import contextlib
import errno
from collections.abc import Iterator

import torch

from pnpscale.engine.checkpoints import complete
from pnpscale.run.job import Job
from pnpscale.system.errors import Diverged, UserError


@contextlib.contextmanager
def explained(job: Job) -> Iterator[None]:
    kind = UserError
    try:
        yield
        return
    except FloatingPointError as error:
        kind, cause = Diverged, f"{error}. Try a lower train.learning_rate, in another run.dir."
    except torch.OutOfMemoryError:
        cause = "The GPU is out of memory. Raise train.accumulation, zero.stage or workers, and run again."
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = f"The disk is full ({error.filename or job.folder}). Make room, and run again to resume."
    saved = complete(job.folder / "checkpoints")
    left = f"The last good checkpoint is {saved[-1]}." if saved else "There is no checkpoint yet."
    raise kind(f"{cause} {left}")
