"""Tiny GGUF files, written with the `gguf` package in the way of llama.cpp's converter."""

import json

import gguf
import numpy as np
import safetensors.torch

KEPT_TYPES = ["Q8_0", "Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
SCALES_AT = {"Q6_K": [208], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q4_1": [0, 2], "Q2_K": [80, 82]}


def random_blocks(kind, outputs, inputs, seed=0):
    """The package cannot quantize to every type, but any bytes with finite scales are a block."""
    block_inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    chance = np.random.default_rng(seed)
    blocks = chance.integers(0, 256, (outputs, inputs // block_inputs, size), np.uint8)
    if kind == "MXFP4":
        blocks[:, :, 0] = chance.integers(116, 120, blocks.shape[:2])
        return blocks
    for at in SCALES_AT.get(kind, [0]):
        scales = chance.normal(0, 1e-4 if block_inputs > 32 else 1e-3, (*blocks.shape[:2], 1))
        blocks[:, :, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks


def _neighbours_paired(weights, heads):
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def convert(folder, path, kind="F32", architecture="llama", edit=None, kinds=None, **options):
    """Writes the Llama in `folder`, and replaces its weights there by those that the file has."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    _add_tokenizer(writer, folder, config["vocab_size"])

    known = gguf.MODEL_ARCH.GRANITE_MOE if architecture == "granitemoe" else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        matrix_kind = (kinds or {}).get(name.split(".")[-2], kind)
        own_kind = gguf.GGMLQuantizationType[matrix_kind if tensor.ndim == 2 else "F32"]
        stored = gguf.quantize(tensor.float().numpy(), own_kind)
        tensors[name] = tensor.float().new_tensor(gguf.dequantize(stored, own_kind))
        if count := heads.get(name.split(".")[-2]):
            stored = _neighbours_paired(stored, count)
        if "input_linear" in name:  # each expert's gate, and then what it gates
            for part, half in zip(("gate", "up"), np.split(stored, 2, axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half.copy())
        else:
            writer.add_tensor(names.get_name(name, [".weight"]), stored, raw_dtype=own_kind)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, folder, size):
    description = json.loads((folder / "tokenizer.json").read_text())
    vocab, special = description["model"]["vocab"], len(description["added_tokens"])
    padding = [f"[PAD{index}]" for index in range(len(vocab), size)]
    kinds = [gguf.TokenType.CONTROL] * special + [gguf.TokenType.NORMAL] * (len(vocab) - special)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(vocab, key=vocab.get), *padding])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    writer.add_eos_token_id(vocab["<|im_end|>"])
    writer.add_chat_template((folder / "chat_template.jinja").read_text())


def convert_granite(folder, path, kind):
    """A dense Granite 4.0 checkpoint, under the names and keys that llama.cpp's converter uses."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "granite")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["shared_intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv([heads["k_proj"]] * config["num_hidden_layers"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    description = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in description["added_tokens"]}
    vocab = description["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list(tokens := sorted(vocab, key=vocab.get))
    writer.add_token_types([kinds[added[x]["special"]] if x in added else 1 for x in tokens])
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template((folder / "chat_template.jinja").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        parts = {name.replace("shared_mlp.output_linear", "mlp.down_proj"): tensor}
        if "input_linear" in name:
            halves = (
                name.replace("shared_mlp.input_linear", f"mlp.{x}_proj") for x in ("gate", "up")
            )
            parts = dict(zip(halves, tensor.chunk(2), strict=True))
        for own, values in parts.items():
            own_kind = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
            stored = gguf.quantize(values.float().numpy(), own_kind)
            if count := heads.get(own.split(".")[-2]):
                stored = _neighbours_paired(stored, count)
            writer.add_tensor(names.get_name(own, [".weight"]), stored, raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
