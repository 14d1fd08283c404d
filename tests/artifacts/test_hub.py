import os
import subprocess
import sys

import pytest

# The hub's client waits for its socket with this timeout.
SELECT_WITH_HUB_TIMEOUT = """
import boxwright, selectors, socket, sys
from huggingface_hub import constants
timeout = getattr(constants, sys.argv[1])
first, second = socket.socketpair()
with selectors.DefaultSelector() as selector:
    selector.register(first, selectors.EVENT_WRITE)
    selector.select(timeout)
print(timeout)
"""


@pytest.mark.parametrize(("timeout", "expected"), [("30", 30), ("1500000000", 999_999)])
@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_hub_timeout_fits_in_a_selector(name, timeout, expected):
    environment = os.environ | {name: timeout}
    output = subprocess.check_output([sys.executable, "-c", SELECT_WITH_HUB_TIMEOUT, name], env=environment)
    assert int(output) == expected
