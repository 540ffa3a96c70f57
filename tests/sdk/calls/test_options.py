"""Each option is declared once. What cannot follow from the declaration is held to it here."""

import pickle
import typing

import pytest

from typedraft import SamplingParams
from typedraft._calls.options import REQUEST_OPTIONS, Options
from typedraft._engine_options import EngineOptions
from typedraft.cli.main import main
from typedraft.decoding.options import declared
from typedraft.engine.chat.abilities import ChatAbilities
from typedraft.engine.config import EngineConfig
from typedraft.server.protocols.chat import ChatRequest
from typedraft.testing import ScriptedLLM

READ_FROM_OTHER_FORMS = {"tools", "tool_choice", "speculative_config"}


@pytest.mark.parametrize(
    ("keywords", "options"), [(Options, REQUEST_OPTIONS), (EngineOptions, declared(EngineConfig))]
)
def test_the_typed_keywords_are_the_declared_options(keywords, options):
    hints = typing.get_type_hints(keywords)
    assert hints.keys() == options.keys()
    for name in hints.keys() - READ_FROM_OTHER_FORMS:
        assert hints[name] == options[name].type, name


def test_the_server_passes_on_each_sampling_option_with_its_default():
    body = ChatRequest.model_validate({"messages": [{"role": "user", "content": ""}]})
    passed, sampling = body.options(ChatAbilities()), declared(SamplingParams)
    assert passed.keys() <= REQUEST_OPTIONS.keys()
    assert sampling.keys() - passed.keys() == {"timeout", "on_limit"}
    differing = {n for n in sampling.keys() & passed.keys() if passed[n] != sampling[n].default}
    assert differing == {"temperature", "retries"}  # OpenAI's default, and a stream's


def test_help_explains_each_engine_option(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = "".join(capsys.readouterr().out.split())
    for name, option in declared(EngineConfig).items():
        assert f"--{name.replace('_', '-')}" in text
        assert "".join(option.metadata["meaning"].split()) in text


def test_a_result_pickles_with_its_value_and_samples():
    result = ScriptedLLM([[1], [2]]).complete("", schema=list[int], n=2)
    copy = pickle.loads(pickle.dumps(result))
    assert copy == result and [sample.value for sample in copy.samples] == [[1], [2]]
