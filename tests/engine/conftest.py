import pytest

from tests.engine.helpers import EOS, save_talker
from tests.models.tiny import save_tiny
from warploom import LLM
from warploom.engine.limits import STEP_POLICIES


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model with no tokenizer and no stop id."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"), eos_token_id=EOS)


@pytest.fixture(params=["cpu", "cpu paced as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def paced(request, monkeypatch):
    """A device. In the second case the CPU pads its steps and overlaps them, as a GPU does."""
    if request.param not in STEP_POLICIES:
        monkeypatch.setitem(
            STEP_POLICIES, "cpu", STEP_POLICIES["cpu"]._replace(pads=True, overlaps=True, packed_draws=32)
        )
    return request.param.split()[0]


@pytest.fixture
def llm(tiny, paced):
    return LLM(tiny, paced)
