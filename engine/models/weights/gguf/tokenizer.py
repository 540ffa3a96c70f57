"""Builds a tokenizer from the token list of a GGUF file."""

import re
from collections.abc import Mapping
from itertools import repeat
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from typedraft.engine.models.spec import refusal
from typedraft.engine.models.weights.files import TokenizerFiles

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
SPACE = "\u2581"
TURN_STARTS = ("<|im_start|>", "<start_of_turn>", "<|turn>")
"""Some exporters give these and the next the type of plain text."""
TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|tool_response>", "<eos>", "<|eot|>", "<|eom|>"),
)
"""A file names one end token, where the checkpoint may have listed several."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)


def _words(letters: str, digits: int) -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{others}|{_BLANKS}"


def _cased_words(ending: str, digits: int) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral")
"""These also begin a text with BOS, unless their file says otherwise."""
SPLITS = {
    **dict.fromkeys(("gpt-2", "phi-2"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "dbrx", "smaug-bpe"),
        (_words(r"\p{L}", 3),),
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{L}", 1),)),
    "qwen35": (_words(r"\p{L}\p{M}", 1),),
    **dict.fromkeys(("tekken", "pixtral"), (_cased_words("", 1),)),
    "gpt-4o": (_cased_words(f"{_CONTRACTION}?", 3),),
}
"""How text is split into words. A file only names its way."""


def read_tokenizer(name: str, metadata: Mapping[str, Any]) -> TokenizerFiles:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = fields["tokens"]
    kinds = [
        CONTROL if kind == NORMAL and text in (*TURN_STARTS, *TURN_ENDS) else kind
        for text, kind in zip(tokens, fields.get("token_type") or repeat(NORMAL), strict=False)
    ]
    fields["token_type"] = kinds
    # A file does not say that Phi-3's tags take in the blanks after them, so its name has to.
    is_phi3 = re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE) is not None
    vocab = {text: i for i, text in reversed([*enumerate(tokens)]) if kinds[i] != UNUSED}
    if fields.get("model") == "gpt2":
        tokenizer = _byte_level(name, fields, vocab)
    elif fields.get("model") in ("llama", "gemma4"):
        tokenizer = _sentencepiece(fields, vocab)
    else:
        raise refusal(name, f"its tokenizer is of the kind {fields.get('model')!r}")
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kinds[index] != USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, index in reversed(vocab.items())
            if kinds[index] in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    ids = {role: fields.get(f"{own}_token_id", len(tokens)) for own, role in roles.items()}
    named = {f"{role}_token": tokens[index] for role, index in ids.items() if index < len(tokens)}
    if (start := ids["bos"] if "bos_token" in named and _adds_bos(fields) else None) is not None:
        bos = [("BOS", start)]
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=bos)
    ends = [fields.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    ends += [vocab[text] for text in TURN_ENDS if text in vocab]
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": value
        for key, value in metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(value, str)
    }
    return TokenizerFiles(
        tokenizer.to_str(), templates, named, [t for t in ends if t is not None], start
    )


def _adds_bos(fields: Mapping[str, Any]) -> bool:
    """As llama.cpp decides it. Early Gemma 4 files wrongly say no."""
    usually = fields["model"] == "llama" or fields.get("pre") in WHOLE_WORDS_FIRST
    return fields["model"] == "gemma4" or bool(fields.get("add_bos_token", usually))


def _listed_merges(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = ((merge, merge.index(" ", 1)) for merge in fields.get("merges", ()))
    return [(merge[:at], merge[at + 1 :]) for merge, at in pairs]


def _byte_level(name: str, fields: Mapping[str, Any], vocab: dict[str, int]) -> Any:
    if (way := fields.get("pre")) not in SPLITS:
        raise refusal(name, f"its tokenizer splits words in an unknown way, {way!r}")
    merges = _listed_merges(fields)
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=way in WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[way]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(fields: Mapping[str, Any], vocab: dict[str, int]) -> Any:
    """With no merges listed, two pieces merge the sooner, the higher the score of their sum."""
    merges = _listed_merges(fields) or [
        (text[:at], text[at:])
        for text in sorted(vocab, key=lambda text: (-fields["scores"][vocab[text]], vocab[text]))
        if fields["token_type"][vocab[text]] == NORMAL
        for at in range(1, len(text))
        if text[:at] in vocab and text[at:] in vocab
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    # Unlike Metaspace, this also puts a space before a text that begins with one.
    has_prefix = fields.get("add_space_prefix", fields["model"] == "llama")
    steps = [normalizers.Prepend(SPACE)] * has_prefix + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    return tokenizer
