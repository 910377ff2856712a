"""Small models of transformers' classes, written once for the tests of packed models."""

import pytest

CLASSES = {
    "llama": ("LlamaForCausalLM", {}),
    "moe": ("Qwen3MoeForCausalLM", {"num_experts": 6}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "oss": ("GptOssForCausalLM", {"num_local_experts": 6}),
    "llama4": ("Llama4ForCausalLM", {}),
    "gemma": ("Gemma3ForCausalLM", {}),  # Its embedding is scaled, and tied.
    "t5": ("T5ForConditionalGeneration", {}),
    "bert": ("BertForMaskedLM", {}),
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    from architectures import write_small_model

    class Folders(dict):
        def __missing__(self, name):
            kind, settings = CLASSES[name]
            self[name] = write_small_model(tmp_path_factory.mktemp(name), kind, **settings)
            return self[name]

    return Folders()


@pytest.fixture
def dense(folders):
    from architectures import load

    return lambda name="llama": load(folders[name], CLASSES[name][0])[0].float()
