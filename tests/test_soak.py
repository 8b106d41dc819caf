"""A short run of `benchmarks.soak`, and that its checks see a wrong reply."""

import json
import random
import sys

import pytest
import torch

from benchmarks import soak, soak_requests


def test_a_short_soak_loses_no_request_and_leaks_no_page(tmp_path, monkeypatch):
    options = "--requests", 160, "--rounds", 2, "--threads", torch.get_num_threads(), "--checkpoints", tmp_path
    monkeypatch.setattr(sys, "argv", ["soak", *map(str, options), "--out", str(tmp_path)])
    monkeypatch.setattr(soak, "MOST_GROWTH", float("inf"))  # So early, kernels are still being loaded.
    soak.main()
    rows = {row.pop("case"): row for row in json.loads(next(tmp_path.glob("soak-*.json")).read_text())["rows"]}
    assert rows["tiny, warploom: soak"]["faults"] == 0
    assert (len(mix := rows["tiny, warploom: mix"]), sum(mix.values())) == (10, 160)


def reply(status, body, missing=0):
    return [(0, f"HTTP/1.1 {status} X\r\ncontent-length: {len(body) + missing}\r\n\r\n{body}")]


@pytest.mark.parametrize("reads", [[], reply(200, "{}", missing=1), reply(500, '{"error": {"code": "server_error"}}')])
def test_every_kind_of_request_notices_a_lost_or_failed_reply(reads):
    mix = soak_requests.Mix(random.Random(0), 4096)
    for case in filter(lambda case: case.check, [mix.case() for _ in range(400)]):
        with pytest.raises(soak_requests.Fault):
            case.check(soak_requests.Reply.of(reads))
