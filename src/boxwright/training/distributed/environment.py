"""The environment variables that torchrun sets. This module does not import PyTorch."""

import os


def is_torchrun_worker() -> bool:
    """Return whether torchrun, or a launcher that sets the same variables, started this process."""
    return {"LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_main_process() -> bool:
    """Return whether this process is rank 0, or is not distributed at all."""
    return not is_torchrun_worker() or int(os.environ["RANK"]) == 0
