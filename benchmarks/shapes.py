"""Models with no weights or random ones, and data for them. None of it needs a network."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3_5TextConfig,
)

from cipr.core import NOTATIONS, Pair
from cipr.pipeline import Dataset, build

_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_LINEAR_KEYS = (
    "head_dim linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim"
)
_TINY = (1024, 32, 64, 2, 2, 1)
_SHAPES = {
    "qwen2.5-3b": (Qwen2Config, (151936, 2048, 11008, 36, 16, 2), _TINY),
    "qwen3.5-4b": (
        Qwen3_5TextConfig,
        (248320, 2560, 9216, 32, 16, 4, 256, 16, 32, 128, 128),
        (*_TINY, 16, 1, 2, 8, 8),
    ),
}
SHAPES = list(_SHAPES)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def config_of(shape: str, tiny: bool) -> PreTrainedConfig:
    kind, *sizes = _SHAPES[shape]
    settings: dict[str, Any] = dict(zip(f"{_KEYS} {_LINEAR_KEYS}".split(), sizes[tiny], strict=False))
    if tiny and kind is Qwen3_5TextConfig:
        settings["layer_types"] = ["linear_attention", "full_attention"]
    return kind(**settings, tie_word_embeddings=True, max_position_embeddings=32768)


def short_pairs(folder: Path, samples: int, tools: int) -> Dataset:
    return build({"sources": [{"synthetic": {"samples": samples, "max_tools": tools}}]}, folder)


def long_pair(folder: Path, words: int) -> Dataset:
    """Half of it is trained, so that it needs many logits. A word is a token."""
    tools = [{"name": f"tool_{n}", "description": "Sum up.", "parameters": {"text": "str"}} for n in range(4)]
    text = " the" * (words // 2)
    turn = {"role": "assistant", "tool_calls": [{"name": "tool_0", "arguments": {"text": text}}]}
    source = folder.with_suffix(".jsonl")
    source.write_text(json.dumps({"messages": [{"role": "user", "content": text}, turn], "tools": tools}))
    return build({"sources": [str(source)]}, folder)


def save_model(folder: Path, config: PreTrainedConfig, data: Dataset, device: torch.device | None) -> str:
    """With a tokenizer trained on the data and, if there is a device to draw them on, random weights."""
    sides = (Pair.from_row(row).perturbed for row in data.rows("twins", "train"))
    texts = (
        turn["content"] for side in sides for turn in NOTATIONS["hermes"].render(side.messages, side.tools)
    )
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        texts,
        min(config.vocab_size, 8192),
        1,
        show_progress=False,
        special_tokens=["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
    )
    tokens = {"eos_token": "<|im_end|>", "pad_token": "<|im_start|>"}
    PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, chat_template=_CHATML, **tokens
    ).save_pretrained(folder)
    config.save_pretrained(folder)
    if device:
        torch.manual_seed(0)
        with device:
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
