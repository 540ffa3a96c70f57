"""Tiny random models, with tokenizers trained on the spot."""

import json
import re

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END, START, TURN_END = range(3)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    json.dumps(
        {"name": "Ada Lovelace", "age": 36, "ok": True, "tags": ["red", "green"], "x": None}
    ),
    json.dumps({"working": "3 times 4", "answer": 12, "items": [{"city": "London"}, False]}),
    "The quick brown fox jumps over the lazy dog. Ada lives in London, and Bob in Paris.\n\n",
    "system user assistant <think> </think>{ END",
] * 3
SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "eos_token_id": [TURN_END, END],
    "bos_token_id": START,
    "pad_token_id": END,
}


def byte_level(corpus=CORPUS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def sentencepiece_style():
    """Byte fallback, and a space before the first word."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=150))
    model = json.loads(trained.to_str())["model"]
    names = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, [*map(tuple, model["merges"])], byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    space = "\u2581"
    steps = [normalizers.Prepend(space), normalizers.Replace(" ", space)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(space, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def save_model(
    folder, family="llama", *, tokenizer=None, dtype=torch.bfloat16, padding=21, shard=None, **shape
):
    tokenizer = tokenizer or byte_level()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    size = tokenizer.get_vocab_size() + padding
    if "hidden_size_per_layer_input" in shape:
        shape["vocab_size_per_layer_input"] = size
    config = transformers.AutoConfig.for_model(family, **{**SHAPE, "vocab_size": size, **shape})
    model = random_model(config, transformers.AutoModelForCausalLM)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    return folder


def random_model(config, kind):
    torch.manual_seed(0)
    model = kind.from_config(config)
    for name, values in model.state_dict().items():
        if re.search(
            r"norm|bias|scal|\.D$", name
        ):  # these start as constants, which would hide a mix-up
            values += 0.2 * torch.randn_like(values)
    return model


def load(config, *shard):
    from typedraft.engine.runtime.loading import ModelLoader

    loader = ModelLoader.of(config)
    return loader.load(loader.runtime(), *shard)
