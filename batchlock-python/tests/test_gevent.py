"""A greenlet that waits lets the others run."""

import pytest

from support import run


@pytest.mark.parametrize("patching", ["patched", "unpatched"])
def test_greenlets_contend_time_out_and_log(server, patching):
    assert run("greenlets", server.url, patching) == "passed\n"
    assert server.locked() == []
