"""Tiny backbones with random weights, saved as a user's folder would be."""

import json

import numpy as np
import pytest
import torch

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "good", "fine", "bad", "poor", "the", "film", "was", "very"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPRIV_FEATURE_CACHE", str(tmp_path / "features"))
    return tmp_path / "features"


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The folders `encoder`, `language` and `vision`, and the data sets `reviews.jsonl` and `images.npz`."""
    import tokenizers
    import transformers

    root = tmp_path_factory.mktemp("backbones")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = transformers.BertConfig(vocab_size=12, pad_token_id=1, max_position_embeddings=16, **sizes)
    transformers.BertModel(encoder).save_pretrained(root / "encoder")
    language = transformers.GPT2Config(
        vocab_size=12, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3
    )
    transformers.GPT2LMHeadModel(language).save_pretrained(root / "language")
    vision = transformers.Dinov2Config(image_size=8, patch_size=4, mlp_ratio=1, **sizes)
    transformers.Dinov2Model(vision).save_pretrained(root / "vision")
    recipe = {"size": {"shortest_edge": 8}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.4]}
    (root / "vision" / "preprocessor_config.json").write_text(json.dumps(recipe))

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(root / "language" / "tokenizer.json"))
    markers = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=markers
    )
    tokenizer.enable_padding(length=16, pad_id=1)
    tokenizer.save(str(root / "encoder" / "tokenizer.json"))

    rng = np.random.default_rng(0)
    reviews = [
        {
            "text": f"the film was {'very ' * rng.integers(4)}{WORDS[4 + i % 4]}",
            "label": i % 4 // 2,
            "user": i // 8,
        }
        for i in range(96)
    ]
    (root / "reviews.jsonl").write_text("\n".join(map(json.dumps, reviews)))
    y = np.arange(96) % 2
    x = rng.random((96, 1, 12, 12), np.float32) / 4
    x[y == 0, :, ::3] += 0.7
    x[y == 1, :, :, ::3] += 0.7
    np.savez(root / "images.npz", x=x, y=y)
    return root
