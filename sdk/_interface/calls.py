"""One call, step by step, for front ends that stream, score or time it themselves."""

from typedraft._calls.collect import collect
from typedraft._calls.dispatch import Dispatcher, SamplesOf, Steps
from typedraft._calls.options import REQUEST_OPTIONS, read_options
from typedraft._calls.plan import Plan, make_plan
from typedraft._calls.prompts.messages import TokenIds, as_messages
from typedraft._calls.result import content_of
from typedraft._calls.scoring import prompt_scorer
from typedraft._calls.stream import PartialReader
from typedraft._engine_options import default_model, engine_config, read_config, write_config
from typedraft._llm import engine_of
from typedraft._remote import wire
from typedraft._remote.http import lines_of, open_client
from typedraft._schemas.constraint import compile_schema
from typedraft._stored import default_model_of
from typedraft._tools.call import as_message_part, new_call_id

__all__ = [
    "REQUEST_OPTIONS",
    "Dispatcher",
    "PartialReader",
    "Plan",
    "SamplesOf",
    "Steps",
    "TokenIds",
    "as_message_part",
    "as_messages",
    "collect",
    "compile_schema",
    "content_of",
    "default_model",
    "default_model_of",
    "engine_config",
    "engine_of",
    "lines_of",
    "make_plan",
    "new_call_id",
    "open_client",
    "prompt_scorer",
    "read_config",
    "read_options",
    "wire",
    "write_config",
]
