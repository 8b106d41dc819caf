"""The CPU's threads: shared by Python threads, resized, put to sleep, and forked."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import warploom


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def product():
    """A call with enough work for the team, and its result."""
    x, weight = torch.randn(3, 512).bfloat16(), torch.randn(700, 512).bfloat16()
    return (lambda: warploom.linear(x, weight)), warploom.linear(x, weight)


def test_python_threads_may_call_at_once():
    weight = torch.randn(700, 512).bfloat16()
    inputs = [torch.randn(rows, 512).bfloat16() for rows in (1, 2, 9, 40)]
    expected = [warploom.linear(x, weight) for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: warploom.linear(x, weight), inputs * 200))
    assert all(map(torch.equal, results, expected * 200))


def test_the_thread_count_does_not_change_a_result(product):
    call, expected = product
    for threads in (1, 3, 2, 64):
        torch.set_num_threads(threads)
        assert torch.equal(call(), expected)


def test_no_wake_up_is_lost(product):
    call, expected = product
    for pause in range(400):  # On both sides of the moment at which a helper goes to sleep.
        time.sleep(pause * 1e-6)
        assert torch.equal(call(), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_kernels(product):
    call, expected = product
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(call().tolist() != expected.tolist()), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0
