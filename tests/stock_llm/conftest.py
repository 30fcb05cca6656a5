import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@pytest.fixture
def folder(tmp_path):
    """Its tokenizer.json has 256 bytes, then two special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<turn>", "<end>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path
