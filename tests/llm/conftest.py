import pytest
from language_models import model_of, tokenizer_of

from rushlight import llm


@pytest.fixture(scope="session")
def llama():
    return model_of("llama")


@pytest.fixture(scope="session")
def llama_file(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("llm") / "llama.pte"
    llm.export(llama, tokenizer_of(), context=400).save(path)
    return path
