"""Reads the tokenizer and the chat templates in a checkpoint's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders

from typedraft.engine.models.weights.files import TokenizerFiles

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(
    folder: Path, read_json: Callable[[str], dict[str, Any]], *, trust_remote_code: bool
) -> TokenizerFiles:
    config = {**read_json("special_tokens_map.json"), **read_json("tokenizer_config.json")}
    tokenizer = None
    if (folder / "tokenizer.json").exists() and not (trust_remote_code and config.get("auto_map")):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    named = named_tokens(config)
    if tokenizer and _is_plain(tokenizer, config):
        _add_listed_tokens(tokenizer, config, [*named.values()])
    else:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, mistral_format=False
        )
        tokenizer, named = loaded.backend_tokenizer, {**loaded.special_tokens_map, **named}
    ends = [tokenizer.token_to_id(named.get("eos_token", ""))]
    model = read_json("config.json")
    for each in (model, model.get("text_config") or {}, read_json("generation_config.json")):
        listed = each.get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
    templates = read_templates(folder, config, read_json("chat_template.json"))
    return TokenizerFiles(tokenizer.to_str(), templates, named, [t for t in ends if t is not None])


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    texts = {name: _text(token) for name, token in config.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _is_plain(tokenizer: Any, config: dict[str, Any]) -> bool:
    """transformers rebuilds Llama's kind of tokenizer, and knows some classes' default tokens."""
    is_llamas = str(config.get("tokenizer_class")).startswith("Llama")
    is_byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    return bool(config.get("eos_token")) and (is_byte_level or not is_llamas)


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_listed_tokens(tokenizer: Any, config: dict[str, Any], special: list[str]) -> None:
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{flag: token[flag] for flag in FLAGS if flag in token})
            for _, token in listed
            if token["content"] not in known
        ]
    )
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        special += map(_text, more.values() if isinstance(more, dict) else more)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in special if text not in known])


def read_templates(
    folder: Path, config: dict[str, Any], processor: dict[str, Any]
) -> dict[str, str]:
    inline = config.get("chat_template") or processor.get("chat_template") or []
    if isinstance(inline, str):
        inline = [{"name": "default", "template": inline}]
    templates = {each["name"]: each["template"] for each in inline}
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    return templates | {name: path.read_text("utf-8") for name, path in paths.items()}
