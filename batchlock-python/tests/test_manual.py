"""Runs the Python code in the manual."""

import asyncio
import re
import runpy
from pathlib import Path
from unittest.mock import MagicMock

import httpx
import pytest

from batchlock import Locker
from support import PATIENCE

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(server, tmp_path):
    """Runs one of a page's examples against the test's server, and returns its globals."""

    def load(page, number):
        code = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[number]
        (tmp_path / "example.py").write_text(code.replace("redis://127.0.0.1", server.url))
        return runpy.run_path(str(tmp_path / "example.py"))

    return load


@pytest.mark.parametrize("page", ["README.md", "batchlock-python/README.md"])
def test_the_first_example(load, capsys, page):
    load(page, 0)
    assert capsys.readouterr().out == "holding ['account:1', 'account:2']\n"


async def test_taking_locks(load):
    example, connection = load("docs/python.md", 0), MagicMock()
    example["transfer"](1, 2, 500)
    example["restock"](connection, [1, 2])
    await example["ask_the_model"](1, 1000)
    assert connection.execute.call_count == 2
    assert [it.weight for it in await example["locker"].aholders("llm")] == [1000]
    assert example["locker"].stats().granted == 3


async def test_the_fastapi_service(load, server):
    example = load("docs/python.md", 1)
    transport = httpx.ASGITransport(example["app"])
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:

        def order(customer, *skus):
            return client.post(f"/orders/{customer}", json=skus)

        answers = await asyncio.gather(*(order(1, "tea", "cups") for _ in range(5)))
        assert sorted(answer.json() for answer in answers) == [False] * 2 + [True] * 3
        async with Locker(server.url).lock("sku:tea"):
            sixth, busy = await asyncio.gather(order(1, "cups"), order(2, "tea"))
        assert (sixth.status_code, busy.status_code) == (429, 409)
        assert int(sixth.headers["Retry-After"]) == pytest.approx(60, abs=PATIENCE)
        assert (await order(3, "x" * 5000)).status_code == 422
        await example["locker"].aclose()
        assert (await order(3, "tea")).status_code == 503
