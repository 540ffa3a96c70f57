"""Renders a chat template as transformers does, without the seconds that importing it takes."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from typedraft.decoding.errors import ConfigError

Message: TypeAlias = Mapping[str, Any]

RESERVED = {
    *("chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages"),
}
"""Arguments of transformers' `apply_chat_template` itself, and no variables of a template."""
PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
"""For a base model."""
_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        self._sources, self._named_tokens = {"default": PLAIN, **sources}, named_tokens
        self.source = "\n".join(self._sources.values())

    def render(
        self, messages: Sequence[Message], opens_turn: bool, options: Mapping[str, Any]
    ) -> str:
        name = "tool_use" if options.get("tools") and "tool_use" in self._sources else "default"
        variables = {**self._named_tokens, "tools": None, "documents": None, **options}
        try:
            return self._compiled[name].render(
                variables, messages=messages, add_generation_prompt=opens_turn
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise ConfigError(f"The model's chat template refused the messages: {error}") from error

    @cached_property
    def _compiled(self) -> dict[str, jinja2.Template]:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        return {
            name: environment.from_string(_TRAINING_MARK.sub(_as_plain_block, source))
            for name, source in self._sources.items()
        }


def _as_plain_block(mark: re.Match[str]) -> str:
    return f"{mark[1]}{'endif' if mark[2] else 'if true'}{mark[3]}"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
