"""How pictures are given: to each verb, to an agent, over HTTP, and wrongly."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
import seeing
from PIL import Image
from pydantic import BaseModel
from seeing import as_file, picture

from typedraft import LLM, Agent, ConfigError, ContextLengthError, ToolCall, Verbatim, connect
from typedraft.engine import images
from typedraft.testing import ScriptedLLM

from serving import KEY, serving

PNG = as_file(picture(1))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
TEXT = {"type": "text", "text": "What?"}


class Receipt(BaseModel):
    paid: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.save_model(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as opened:
        yield opened


def user(*parts, **more):
    return [{"role": "user", "content": list(parts), **more}]


def odds(llm, prompt="What?", **options):
    return llm.score(prompt, ["a"], **options)[0]


def test_every_spelling_is_the_same_picture(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    parts = [{"type": "image", "image": each} for each in (path, PNG, picture(1), URL)]
    parts += [{"type": "image_url", "image_url": {"url": URL}}]
    found = {odds(llm, user(part, TEXT)) for part in parts}
    found |= {odds(llm, images=each) for each in ([path], [str(path)], [PNG], picture(1))}
    found |= {odds(llm, user(TEXT, images=[BASE64]))}
    assert len(found) == 1 and not found & {odds(llm), odds(llm, images=[picture(2)])}


def test_every_verb_takes_pictures(llm):
    asked = {"schema": Receipt, "images": [PNG]}
    result = llm.complete("What?", **asked)
    assert llm.generate("What?", **asked) == result.value
    others = [[*llm.stream("What?", **asked)][-1].result, dict(llm.map({1: "What?"}, **asked))[1]]
    assert [each.confidence for each in others] == [result.confidence] * 2
    assert result.confidence != llm.complete("What?", schema=Receipt).confidence
    with pytest.raises(ConfigError, match="extract takes no images"):
        llm.extract("What?", **asked)


def test_a_job_notices_that_a_picture_has_changed(llm, tmp_path):
    path, checkpoint = tmp_path / "a.png", tmp_path / "job"
    rows = {1: user({"type": "image", "image": path}, TEXT)}
    path.write_bytes(PNG)
    assert [len([*llm.map(rows, schema=bool, checkpoint=checkpoint)]) for _ in "12"] == [1, 0]
    path.write_bytes(as_file(picture(2)))
    with pytest.raises(ConfigError):
        [*llm.map(rows, schema=bool, checkpoint=checkpoint)]


def test_an_agent_keeps_its_pictures_in_messages_that_can_be_saved():
    def note(text: str) -> str:
        """Notes it."""
        return "Noted."

    llm = ScriptedLLM([ToolCall("note", {"text": "tea"}), "Done.", "Tea."])
    agent = Agent(llm, [note], policy=None)
    history = json.loads(json.dumps(agent.run("Note it.", images=[picture(1)]).messages))
    agent.run("What was it?", history=history)
    assert [[x.get("images", 0) for x in each] for each in llm.requests] == [
        [1],
        [1, 0, 0],
        [1, 0, 0, 0, 0],
    ]


def test_a_users_text_spells_no_placeholder(llm):
    spelled = llm.complete("<image>" * 3, images=[PNG], max_tokens=1)
    plain = llm.complete("", images=[PNG], max_tokens=1)
    assert not spelled.error and spelled.usage.prompt_tokens > plain.usage.prompt_tokens + 9


def test_a_picture_comes_out_as_a_viewer_shows_it():
    upright, exif = picture(1), Image.Exif()
    exif[274] = 6
    assert (
        images.decode(as_file(upright.rotate(90, expand=True), exif=exif)).tobytes()
        == upright.tobytes()
    )
    for image, kind, colour in [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("L", (4, 4), 77), "JPEG", (77, 77, 77)),
        (Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), "PNG", (128, 128, 128)),
    ]:
        assert images.decode(as_file(image, kind)).getpixel((1, 1)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([PNG[:200]], "damaged"),
        ([b""], "is empty"),
        ([b"%PDF-1.7"], "formats PNG"),
        ([as_file(Image.new("1", (9000, 9000)))], "more than 64,000,000 pixels"),
        ([as_file(picture(1), "TIFF", save_all=True, append_images=[picture(2)])], "several pages"),
        ([PNG] * 33, "the limit is 32"),
        ([PNG] * 30, "Send fewer"),
        ([Path("nowhere.png")], "Cannot read the picture"),
        (["http://127.0.0.1:1/a.png"], "not fetched"),
        ([7], "a Path, bytes or a PIL image"),
    ],
    ids=range(10),
)
def test_a_bad_picture_names_its_fault(llm, given, cause):
    with pytest.raises((ConfigError, ContextLengthError), match=cause):
        llm.generate("What?", images=given)


def test_what_cannot_work_with_a_picture_says_so(llm, open_llm):
    with pytest.raises(ConfigError, match="for text alone"):
        open_llm().generate(user(TEXT, images=[BASE64]))
    with pytest.raises(ConfigError, match="cannot come from a picture"):
        llm.generate("What?", images=[PNG], schema=Verbatim)


def test_a_start_for_text_imports_nothing_for_pictures(folder):
    code = "import sys, typedraft; typedraft.LLM(sys.argv[1]).generate('hi', max_tokens=1)\n"
    code += "print([x for x in sys.modules if '.models.vision.' in x])"
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "[]\n"


@pytest.mark.slow
def test_the_real_clients_send_a_picture(llm, folder, tmp_path):
    wanted = llm.generate("What?", images=[PNG], max_tokens=6)
    assert wanted != llm.generate("What?", images=[picture(2)], max_tokens=6)
    (path := tmp_path / "a.png").write_bytes(PNG)
    with serving(folder) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        asked = {"model": "tiny", "temperature": 0}
        messages = user({"type": "image_url", "image_url": {"url": URL}}, TEXT)
        chat = client.chat.completions.create(messages=messages, max_tokens=6, **asked)
        parts = {"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}
        response = client.responses.create(input=user(*parts), max_output_tokens=6, **asked)
        typed = client.chat.completions.parse(messages=messages, response_format=Receipt, **asked)

        claude = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
        source = {"type": "base64", "media_type": "image/png", "data": BASE64}
        greedy = {"model": "tiny", "extra_body": {"temperature": 0}}
        greedy["messages"] = user({"type": "image", "source": source}, TEXT)
        message = claude.messages.create(max_tokens=6, **greedy)
        parsed = claude.messages.parse(max_tokens=40, output_format=Receipt, **greedy)

        remote = connect(server.url, api_key=KEY).generate("What?", images=[path], max_tokens=6)
        texts = [chat.choices[0].message.content, response.output_text, message.content[0].text]
        assert [*texts, remote] == [wanted] * 4
        value = llm.generate("What?", images=[PNG], schema=Receipt)
        assert typed.choices[0].message.parsed == parsed.parsed_output == value
        for named in (str(path), path.as_uri(), f"{server.url}/health"):
            for part in (
                {"type": "image", "image": named},
                {"type": "image_url", "image_url": {"url": named}},
            ):
                with pytest.raises(openai.BadRequestError):
                    client.chat.completions.create(messages=user(part, TEXT), **asked)
