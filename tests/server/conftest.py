import contextlib
import threading

import pytest

from tests.engine.helpers import EOS, save_talker
from tests.server.helpers import KEY, NAME, Endpoint, serving
from warploom import LLM
from warploom.server.settings import Settings, listen


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return save_talker(folder, max_position_embeddings=2**17, eos_token_id=EOS)


@pytest.fixture(scope="session")
def process(model):
    """`warploom serve` in a process of its own, on the CPU."""
    with serving(model) as (_, endpoint):
        yield endpoint


@pytest.fixture
def threaded(model):
    """Starts a server in this process, where a test can reach its engine."""
    from warploom.server.placement import SameProcess

    def start(device="cpu", llm=None, **settings):
        llm = llm or LLM(model, device, max_batch=2)
        listener = stack.enter_context(listen("127.0.0.1", 0, may_be_public=False))
        server = stack.enter_context(contextlib.closing(SameProcess(llm, Settings(NAME, KEY, **settings), listener)))
        thread = threading.Thread(target=server.run)
        stack.callback(thread.join)
        stack.callback(server.stop)
        thread.start()
        return server, stack.enter_context(Endpoint(listener.getsockname()[1]))

    with contextlib.ExitStack() as stack:
        yield start
