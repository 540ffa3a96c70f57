"""The jobs whose checkpoints lie in data/. Each was begun by the release that its file names."""

import datetime
import enum
import json
import math
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import UUID4, AliasChoices, BaseModel, BeforeValidator, Field, IPvAnyAddress

from typedraft import Choice, Grammar, Regex, StructuralTags, Tag

import tiny

WEIGHTS = "model.safetensors"


class Quarter(enum.IntEnum):
    FIRST = 1
    SECOND = 2


class Line(BaseModel):
    item: str = Field(pattern=r"^[\w ]+$", max_length=9)
    price: Decimal = Field(ge=0)


class Order(BaseModel):
    """One of each thing that typedraft describes otherwise than pydantic does."""

    code: Annotated[str, Field(pattern=re.compile("^[a-c]{2}$", re.I))]
    lines: list[Line] = Field(max_length=1, validation_alias=AliasChoices("lines", "items"))
    sales: dict[Quarter, int]
    stars: Annotated[int, BeforeValidator(int), Field(ge=1, le=5)]
    weight: Annotated[int | float, Field(gt=0)]
    placed: datetime.datetime
    ticket: UUID4
    address: IPvAnyAddress | None
    parent: uuid.UUID | None = None


ROWS = [("a", "Ada lives in London."), (2, [{"role": "user", "content": "Bob is 7."}])]
JOBS = {
    "text": {},
    "type": {"schema": Order},
    "json_schema": {
        "schema": {"properties": {"größe": {"type": "integer", "nullable": True}}},
        "system": "Be exact.",
        "examples": [("One.", {"größe": 1})],
        "layout": "indented",
    },
    "regex": {"schema": Regex(r"\d+"), "temperature": 0.5, "seed": 3, "stop": ["x"]},
    "choice": {"schema": Choice(["a", "b"]), "describe_schema": False, "logit_bias": {5: 1}},
    "grammar": {"schema": Grammar('root ::= "x" | "y"'), "reasoning_tokens": 2},
    "tags": {"schema": StructuralTags([Tag("<a>", bool, "</a>")]), "on_limit": "close"},
}


def save_fixed_model(folder):
    """A Llama whose config and weights depend on no library's version, nor does its identity."""
    folder = Path(tiny.save_model(folder))
    config = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 421, **tiny.SHAPE}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {k: v.shape for k, v in safetensors.torch.load_file(folder / WEIGHTS).items()}
    shapes |= dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"], (421, 72))
    weights = {
        name: ((torch.arange(math.prod(shape)) * 37 % 101 - 50) / 256).view(shape).bfloat16()
        for name, shape in shapes.items()
    }
    safetensors.torch.save_file(weights, folder / WEIGHTS)
    return folder
