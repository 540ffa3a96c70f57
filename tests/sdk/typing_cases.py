"""What a type checker infers. `make lint` runs mypy on this file; nothing calls it."""

from typing import Any, Literal, assert_type

from pydantic import BaseModel

from typedraft import LLM, Agent, Constraint, Partial, Regex, Result, generate


class Person(BaseModel):
    name: str


async def cases(llm: LLM, texts: list[str]) -> None:
    assert_type(generate("x", schema=Person), Person)
    assert_type(generate("x"), str)
    assert_type(generate(texts, schema=Person), list[Person])
    assert_type(llm.generate("x", schema=list[Person], temperature=0.5), list[Person])
    assert_type(llm.generate([{"role": "user", "content": "x"}], schema=Person), Person)
    assert_type(llm.generate(["x", "y"]), list[str])
    assert_type(llm.generate("x", schema=Regex("a")), str)
    assert_type(llm.generate("x", schema={"type": "array"}), Any)
    assert_type(llm.generate("x", schema='{"type": "array"}'), Any)
    assert_type(llm.generate("x", schema=Literal["a", "b"]), Literal["a", "b"])
    assert_type(llm.generate("x", schema=Person | None), Person | None)
    assert_type(llm.complete(texts, schema=Person | int), list[Result[Person | int]])
    assert_type(llm.compile(Person), Constraint[Person])
    assert_type(llm.generate("x", schema=llm.compile(Person)), Person)
    assert_type(llm.complete("x", schema=Person).value, Person)
    assert_type(llm.complete(texts, schema=Person), list[Result[Person]])
    assert_type(next(llm.stream("x", schema=Person)), Partial[Person])
    assert_type(await llm.agenerate("x", schema=Person), Person)
    assert_type(await llm.acomplete("x"), Result[str])
    assert_type(await anext(llm.astream("x", schema=Person)), Partial[Person])
    assert_type(next(llm.map(enumerate(texts), schema=Person)), tuple[int, Result[Person]])
    assert_type(Agent(llm, tools=[len], schema=Person).run("x").value, Person)
    assert_type((await Agent(llm, [len], system="x").arun("x")).value, str)
    llm.generate("x", temprature=1)  # type: ignore[call-overload]
