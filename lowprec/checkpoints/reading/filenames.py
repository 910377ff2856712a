"""What the files of a model's folder are, to judge by their names."""

import fnmatch
from collections.abc import Iterable, Sequence
from pathlib import Path

from lowprec.checkpoints.reading.locate import CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATES = "additional_chat_templates"

# These say how the weights are stored, so they are true of one checkpoint only.
DESCRIPTIONS = (CONFIG, MODELOPT_CONFIG, GPTQ_CONFIG, "quantization_config.json")
ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
# No loader reads these, and they are the likeliest to be the user's own writing.
PROSE = ("*.md", "readme*", ".gitattributes")

# Besides weights, descriptions and remote code. These may be deleted, so no pattern is wide.
_READ_BY_LOADERS = (
    *(GENERATION_CONFIG, "chat_template.jinja", "chat_template.json", CHAT_TEMPLATES, *ADAPTER),
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json", "added_tokens.json"),
    *("special_tokens_map.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "tekken.json"),
    *("vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "merges.txt", "bpe.codes"),
    *("spiece.model", "sentencepiece*.model", "spm.model", "spm_char.model", "source.spm"),
    *("target.spm", "target_vocab.json", "entity_vocab.json", "tiktoken.model", "*.tiktoken"),
    *("prophetnet.tokenizer", "normalizer.json", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json", "speaker_embeddings_path.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("audio_tokenizer_config.json", "modules.json", "sentence_*_config.json"),
    "config_sentence_transformers.json",
)
_PRIVATE = (
    # A training run's state and logs. Its pickled arguments may hold a token.
    *("checkpoint-[0-9]*", "global_step[0-9]*", "training_args.bin", "trainer_state.json"),
    *("optimizer*.pt", "optimizer*.bin", "scheduler*.pt", "scheduler*.bin", "scaler.pt"),
    *("rng_state*.pth", "random_states*.pkl", "runs", "logs", "wandb", "mlruns", "mlflow.db"),
    *("lightning_logs", "tensorboard", "*.tfevents.*", "*.log", "slurm-*", "nohup.out"),
    # Data sets.
    *("*.arrow", "*.jsonl", "*.parquet"),
    # Credentials.
    *("*.env", "*.key", "*.pem", "id_rsa*", "id_ecdsa*", "id_ed25519*", "credentials*", "secrets*"),
    *("token", "token.txt", "hf_token*", "stored_tokens"),
)
_NAMES_SHOWN = 8


def is_named(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def is_read_by_loaders(place: Path) -> bool:
    """Whether loaders read a file, given by its path relative to the model's folder."""
    is_template = place.parent.name == CHAT_TEMPLATES and place.suffix == ".jinja"
    return is_template or is_named(place, _READ_BY_LOADERS)


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") and path.name != ".gitattributes"


def is_private(path: Path) -> bool:
    return is_named(path, _PRIVATE)


def listing(paths: Sequence[Path]) -> str:
    rest = len(paths) - _NAMES_SHOWN
    return ", ".join(map(str, paths[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")
