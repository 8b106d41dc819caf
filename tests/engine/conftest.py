import pytest

from tests.engine.helpers import EOS, save_talker
from tests.models.tiny import save_tiny
from warploom import LLM


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model with no tokenizer and no stop id."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"), eos_token_id=EOS)


@pytest.fixture
def llm(tiny, device):
    return LLM(tiny, device)
