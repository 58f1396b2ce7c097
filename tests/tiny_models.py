"""Tiny transformers models with random weights, saved as a user's local folder would be."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{index}" for index in range(20)]
_MARKS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_STILL = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}


def _save(folder, kind, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind.from_config(config).save_pretrained(folder)


def _save_tokeniser(folder, template=None, **special):
    vocabulary = {token: at for at, token in enumerate([*dict.fromkeys(special.values()), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, special["unk_token"]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        marks = [(token, vocabulary[token]) for token in special.values()]
        words.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def save_encoder(folder):
    """With a masked-word head, as BERTs are published, and with no dropout."""
    sizes = {"dim": 8, "hidden_dim": 12, "n_layers": 3, "n_heads": 2, "max_position_embeddings": 16}
    config = transformers.DistilBertConfig(vocab_size=24, initializer_range=0.3, **sizes, **_STILL)
    _save(folder, transformers.AutoModelForMaskedLM, config)
    _save_tokeniser(folder, "[CLS] $A [SEP]", **_MARKS)


def save_bert(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=24, intermediate_size=8, **sizes)
    _save(folder, transformers.AutoModelForMaskedLM, config)
    _save_tokeniser(folder, "[CLS] $A [SEP]", **_MARKS)


def save_decoder(folder, dropout=0.0):
    """Like GPT-2, it ties its head to its embedding and has no padding token."""
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 21}
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **drops)
    _save(folder, transformers.AutoModelForCausalLM, config)
    _save_tokeniser(folder, **dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<end>"))


def save_resnet(folder):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    config.num_labels, config.layer_type = 5, "basic"
    _save(folder, transformers.AutoModelForImageClassification, config)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}'
    )


def texts(count, seed=0):
    """Different runs of consecutive words, from 1 to 9 long."""
    runs = [" ".join(WORDS[at : at + length]) for at in range(11) for length in range(1, 10)]
    return np.random.default_rng(seed).permutation(runs)[:count].tolist()
