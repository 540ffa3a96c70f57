"""Tiny random models that see, pictures for them, and transformers as their oracle."""

import io
import json

import numpy as np
import torch
import transformers
from families import FAMILIES
from PIL import Image

import tiny

ROWS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TOKENS = {
    "idefics3": [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *ROWS,
    ],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "qwen3_vl": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
WRITTEN = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
}
CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
SIGLIP = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "patch_size": 4}
SIGLIP |= {"num_attention_heads": 2, "initializer_range": 0.2}
QWEN = {"hidden_size": 32, "intermediate_size": 56, "depth": 3, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 72, "num_position_embeddings": 25, "initializer_range": 0.2}
AXES = {"rope_type": "default", "rope_theta": 99.0, "mrope_section": [4, 2, 2]}
KIND = transformers.AutoModelForImageTextToText


def save_model(folder, family):
    like = "qwen3_vl" if family == "qwen3_5" else family
    (tokenizer := tiny.byte_level()).add_special_tokens(TOKENS[like])
    token, start, end = map(tokenizer.token_to_id, TOKENS[like][:3])
    template = tiny.TEMPLATE.replace("{{ m.content }}", CONTENT.replace("PICTURE", WRITTEN[like]))
    named = dict(zip(("image_token", "boi_token", "eoi_token"), TOKENS[like], strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        chat_template=template,
        extra_special_tokens=named if family == "gemma3" else {},
    )
    text = {**tiny.SHAPE, "vocab_size": len(tokenizer)}
    if family == "idefics3":
        fields = {"vision_config": SIGLIP | {"image_size": 24}, "scale_factor": 2}
        fields |= {"image_token_id": token, "text_config": text | {"model_type": "llama"}}
        sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
    elif family == "gemma3":
        fields = {"vision_config": SIGLIP | {"image_size": 32}, "mm_tokens_per_image": 16}
        fields |= {"image_token_index": token, "boi_token_index": start, "eoi_token_index": end}
        fields["text_config"] = text | FAMILIES["gemma3_text"]
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    else:
        own = (
            FAMILIES["qwen3_5_text"] | {"head_dim": 64} if family == "qwen3_5" else {"head_dim": 16}
        )
        fields = {
            "text_config": text | own | {"rope_parameters": dict(AXES)},
            "image_token_id": token,
        }
        fields["vision_config"] = QWEN | {"deepstack_visual_indexes": [0, 1]}
        sizes = {"shortest_edge": 256, "longest_edge": 2000}
        images = transformers.Qwen2VLImageProcessorPil(size=sizes, patch_size=4)
    model = tiny.random_model(transformers.AutoConfig.for_model(family, **fields), KIND)
    for name, values in model.state_dict().items():
        if "mm_input_projection" in name:  # which starts as zeros
            values += 0.2 * torch.randn_like(values)
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return folder


def picture(seed, width=50, height=30):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def oracle_logprobs(folder, messages, output):
    """The prompt's length, and the log probabilities before each token of `output`."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = json.loads((folder / "preprocessor_config.json").read_text())
    pictures = [part["image"] for x in messages for part in x["content"] if "image" in part]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if config.model_type == "idefics3":
        images = transformers.Idefics3ImageProcessorPil.from_dict(options)
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=9)
        inputs = processor(text=text, images=pictures, return_tensors="pt")
    elif config.model_type == "gemma3":
        images = transformers.Gemma3ImageProcessorPil.from_dict(options)
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
        inputs = processor(text=text, images=pictures, return_tensors="pt")
    else:  # its processor needs torchvision, for videos
        inputs = transformers.Qwen2VLImageProcessorPil.from_dict(options)(
            pictures, return_tensors="pt"
        )
        for count in inputs["image_grid_thw"].prod(1) // 4:
            text = text.replace("<|image_pad|>", "\0" * count, 1)
        inputs["input_ids"] = torch.tensor([tokenizer.encode(text.replace("\0", "<|image_pad|>"))])
    length = inputs["input_ids"].shape[1]
    ids = torch.cat([inputs["input_ids"], torch.tensor([output])], 1)
    inputs = {k: x for k, x in inputs.items() if k.startswith(("pixel", "image"))}
    if name := {"idefics3": None, "gemma3": "token_type_ids"}.get(
        config.model_type, "mm_token_type_ids"
    ):
        inputs[name] = (ids == config.image_token_id).long()
    model = KIND.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return length, model(ids, **inputs).logits[0, length - 1 : -1].log_softmax(-1)
