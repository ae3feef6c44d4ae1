"""The share of an accelerator's memory that a job may use."""

import os

USABLE = 0.9  # The rest is for the driver, the collectives' buffers and the programs themselves.


def claim_device_memory() -> None:
    """JAX takes 75% of a GPU unless told otherwise before it starts. The user's own setting stands."""
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(USABLE)
