"""An agent's policy, on the real masks and scores of a model whose odds are given."""

import asyncio
import json
import random

import pytest

from typedraft import (
    Agent,
    ConfigError,
    DefaultPolicy,
    Intervention,
    Seen,
    Tool,
    ToolCall,
    ToolError,
    read_only,
)
from typedraft.testing import ScriptedLLM

import tiny
from scripts import weighs

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{% for t in tools %}\n{{ t | tojson }}{% endfor %}\n"
    '</tools>\nCall with <tool_call>\n{"name": NAME, "arguments": {}}\n</tool_call><|im_end|>\n'
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def call(name, **arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@read_only
def orders() -> list:
    return [{"order_id": 1, "item": "kettle"}, {"order_id": 2, "item": "tent"}]


@read_only
def track(order_id: int) -> str:
    if order_id > 2:
        raise ToolError("No such order.")
    return "lost"


def cancel(order_id: int) -> str:
    """Finds an order and cancels it."""
    return "Cancelled."


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("tools"), max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def agent(scripted, tool_model):
    """`turn` gives the odds in the conversation. Asked apart, the model names `goal`, and says yes
    if `yes` holds of the question."""
    mind = {}

    def replies(prompt):
        if "<tools>" in prompt:
            said = mind["turn"](prompt.rpartition("</tools>")[2])
            return {said: 1} if isinstance(said, str) else said
        if "Write a message" in prompt:
            return {mind["request"] if mind["item"] in prompt else "x": 1}
        is_yes = mind["yes"](prompt)
        return {"Yes": 0.99 if is_yes else 0.01, "No": 0.01 if is_yes else 0.99, mind["goal"]: 1}

    llm = scripted(weighs(replies), path=tool_model)

    def make(turn, goal, *, yes=lambda _: True, item="", tools=(orders, track, cancel), **options):
        mind.update(turn=turn, goal=goal, yes=yes, item=item, request="Go.")
        return Agent(llm, tools, max_tokens=120, **options)

    return make


def names(run):
    return [each.name for each in run.calls]


def test_only_its_author_says_that_a_tool_only_reads():
    def get_order() -> None:
        """Look up an order."""

    assert not Tool(get_order).read_only and Tool(get_order, read_only=True).read_only
    assert Tool(orders).read_only and not Tool(orders, read_only=False).read_only
    assert orders()[0]["item"] == "kettle"


def test_a_model_that_stops_early_is_pushed_into_a_read_but_not_by_the_plain_loop(agent):
    def turn(chat):
        return "Lost." if "lost" in chat else {"No idea.": 0.8, call("track", order_id=1): 0.2}

    events = [*agent(turn, "track").stream("Go.")]
    run, [step] = events[-1].run, [x.intervention for x in events if x.kind == "intervention"]
    assert (run.value, run.interventions, step.kind) == ("Lost.", [step], "push") and step.reason
    assert "pushed" in run.calls[0].doubts
    assert agent(turn, "track", policy=None).run("Go.").value == "No idea."
    assert agent(turn, "none").run("Go.").value == "No idea."


@pytest.mark.parametrize("heeds", [False, True])
def test_it_is_only_reminded_of_a_change_and_stays_free(agent, heeds):
    def turn(chat):
        if "Cancelled." in chat:
            return "Done."
        odds = 0.9 if heeds and "not called cancel" in chat else 0.2
        return {"Noted.": 1 - odds, call("cancel", order_id=1): odds}

    run = agent(turn, "cancel", yes=lambda asked: "Next step" in asked, tools=[cancel]).run("Go.")
    assert (names(run), run.value) == ((["cancel"], "Done.") if heeds else ([], "Noted."))
    assert [step.kind for step in run.interventions] == ["remind"]
    assert "not called" not in str(run.messages)


@pytest.mark.parametrize("place", ["system", "request", "history"])
def test_a_second_look_sees_a_ban_wherever_it_stands(agent, place):
    def turn(chat):
        if "was not run" in chat:
            return "I left it."
        return {call("cancel", order_id=1): 0.7, "Noted.": 0.3}

    ban = {place: "Nichts ändern!"}
    made = agent(
        turn,
        "cancel",
        yes=lambda x: "Nichts" not in x and "Next step" in x,
        system=ban.get("system"),
    )
    history = [
        {"role": "user", "content": ban.get("history", "Hi")},
        {"role": "assistant", "content": "OK"},
    ]
    run = made.run(ban.get("request", "") + " A long mail." * 90, history=history)
    assert (names(run), run.value) == ([], "I left it.")
    assert "cancel was not run" in run.withdrawn[0].reason and run.withdrawn[0].doubts


def test_a_call_that_the_model_has_no_doubt_of_runs_as_it_is(agent):
    def turn(chat):
        done = chat.count("tool\n")
        return [call("orders"), call("cancel", order_id=1), "Done."][done]

    run = agent(turn, "none", yes=lambda _: False, item="tent").run("Go.")
    assert run.calls[1] == ToolCall("cancel", {"order_id": 1}, result="Cancelled.")


@pytest.mark.parametrize("tool", ["track", "cancel"])
def test_a_read_is_aimed_at_the_record_that_is_meant_and_a_change_is_only_withdrawn(agent, tool):
    def turn(chat):
        done = chat.count("tool\n")
        unsure = {call(tool, order_id=1): 0.6, call(tool, order_id=2): 0.4}
        return [call("orders"), unsure, "Done."][min(done, 2)]

    run = agent(turn, "none", item="tent").run("Go.")
    assert [x.arguments for x in run.calls[1:]] == [{"order_id": 2}] * (tool == "track")
    assert run.interventions[0].kind == ("aim" if tool == "track" else "withdraw")


def test_an_answer_that_claims_a_change_which_never_ran_is_asked_for_again(agent):
    def turn(chat):
        said = "I could not." if "must not say" in chat else "It is cancelled."
        return {said: 0.9, call("cancel", order_id=1): 0.1}

    made = agent(turn, "cancel", yes=lambda asked: "It is cancelled." in asked, tools=[cancel])
    events = [*made.stream("Go.")]
    assert "".join(event.delta for event in events) == events[-1].run.value == "I could not."


@pytest.mark.parametrize("wanted", ["refund", "drop"])
def test_what_the_masks_chose_in_place_of_the_model_is_withdrawn(agent, wanted):
    def refund(order_id: Seen[int]) -> str:
        return "Refunded."

    def drop() -> str:
        return "Dropped."

    def turn(chat):
        return "No." if "was not run" in chat else call("refund", order_id=999)

    run = agent(turn, "none", tools=[refund, drop]).run("Order 7" if wanted == "refund" else "Go.")
    assert not run.calls and run.withdrawn[0].name == wanted and "forced" in run.withdrawn[0].doubts


def test_a_schema_turns_no_answer_into_a_call(agent):
    def turn(chat):
        return "7" if "Call no more" in chat else {"Well": 0.9, call("cancel", order_id=1): 0.1}

    run = agent(turn, "cancel", schema=dict[str, int] | int, policy=None).run("Go.")
    assert (run.calls, run.value) == ([], 7)


def test_nothing_changes_that_the_model_did_not_choose(agent):
    for seed in range(25):
        chance, ran, chosen = random.Random(seed), [], set()

        def tool(name, ran=ran, chance=chance):
            def act(order_id: int) -> list:
                ran.append((name, order_id))
                return orders()

            words = chance.choice(["Look up", "Finds and deletes", "Calculate and charge"])
            return Tool(act, name=name, description=words, read_only=chance.random() < 0.4)

        tools = [*map(tool, chance.sample(["get_a", "list_b", "query", "pay", "find_c"], 3))]

        def turn(chat, seed=seed, tools=tools, chosen=chosen):
            own = random.Random(f"{seed} {chat}")
            best, other = ((own.choice(tools).name, own.choice([1, 2])) for _ in range(2))
            calling = own.choice([0.001, 0.1, 0.4, 0.6, 0.99])
            chosen |= {best} if calling > 0.5 else set()
            odds = {call(other[0], order_id=other[1]): 0.2 * calling}
            odds[call(best[0], order_id=best[1])] = calling - 0.2 * calling * (best != other)
            return odds | {"Well.": 1 - calling}

        says = chance.random() < 0.7
        goal, item = chance.choice(tools).name, chance.choice(["tent", "kettle"])
        run = agent(turn, goal, yes=lambda _, says=says: says, item=item, tools=tools).run("Go.")
        may_change = {each.name for each in tools if not each.read_only}
        assert {each for each in ran if each[0] in may_change} <= chosen, seed
        assert all(step.reason for step in run.interventions)


class Steering(DefaultPolicy):
    def __init__(self, before=None, review=None):
        self.before, self.review = before, review

    def before_turn(self, turn):
        return None if turn.calls or turn.interventions else self.before

    async def review_call(self, turn, call):
        return self.review


def test_a_policy_of_ones_own_runs_on_a_script_and_cannot_steer_a_change():
    def run(policy):
        replies = [ToolCall("cancel", {"order_id": 1}), "No."]
        return Agent(llm := ScriptedLLM(replies), [track, cancel], policy=policy).run("Go."), llm

    done, llm = run(Steering(review=Intervention("withdraw", "It is Sunday.")))
    assert not done.calls and done.withdrawn[0].reason == "It is Sunday."
    assert "It is Sunday." in llm.requests[-1][-1]["content"]
    aim = Intervention("aim", "Why not.", ToolCall("cancel", {"order_id": 2}))
    for policy in (
        Steering(Intervention("push", "Why not.", tools=["cancel"])),
        Steering(review=aim),
    ):
        with pytest.raises(ConfigError, match="only a read-only tool"):
            run(policy)
    with pytest.raises(ConfigError, match="before_turn"):
        run("careful")


def test_a_script_goes_through_the_default_policy():
    bad = ToolCall("track", {"order_id": 9})
    run = Agent(ScriptedLLM([bad, bad, "Sorry."]), [track]).run("Go.")
    assert len(run.calls) == 1 and run.withdrawn == [bad]


def test_async_tools_share_one_event_loop_over_turns_and_runs():
    async def loop() -> int:
        return id(asyncio.get_running_loop())

    agent = Agent(ScriptedLLM([ToolCall("loop"), ToolCall("loop"), "."] * 2), [read_only(loop)])
    assert len({x.result for _ in range(2) for x in agent.run("Go.").calls}) == 1


def test_a_generator_is_a_tool_and_no_fault_loses_another_result():
    def pages() -> object:
        yield "A-17"
        raise ToolError("The second page is gone.")

    async def parcels() -> object:
        yield "B-2"

    def opaque() -> object:
        return object()

    calls = [ToolCall(name) for name in ("opaque", "pages", "parcels")]
    with pytest.raises(Exception, match="no form as text") as caught:
        Agent(ScriptedLLM([calls]), [opaque, pages, parcels]).run("Go.")
    results = [x["content"] for x in caught.value.messages if x["role"] == "tool"]
    assert results == ["Error: The second page is gone.", '["B-2"]']
