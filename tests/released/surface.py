"""Everything that a user's program can name, as plain data.

Run it at a release to record that release, and keep only the names that its manual shows:
`PYTHONPATH=tests/support python tests/released/surface.py > FILE`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

from typedraft.cli.main import main
from typedraft.server.app import ServerOptions, create_app

MODULES = ["typedraft", "typedraft.testing", "typedraft.ray_data"]
BENCHMARKS = ["throughput", "latency", "serve", "kernels", "accuracy", "schemas", "gpu"]
COMMANDS = ["generate", "extract", "check", "serve", "tune", *(f"bench {b}" for b in BENCHMARKS)]


def public(name):
    return not name.startswith("_") or name in ("__enter__", "__exit__")


def parameters(function):
    """The place of a positional parameter is part of its name, and so is any default."""
    found = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if public(parameter.name):
            place = index if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else "keyword"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            found.append(f"{place} {parameter.name}{default}")
    return found


def describe(name, value):
    surface = {name: []}
    if not (inspect.isclass(value) and issubclass(value, BaseException)):
        surface[name] = parameters(value)
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("typedraft")]
        members = {member for base in ours for member in vars(base) if public(member)}
        if dataclasses.is_dataclass(value):
            members |= {field.name for field in dataclasses.fields(value) if public(field.name)}
        surface[f"{name} members"] = sorted(members)
        surface[f"{name} bases"] = sorted(b.__name__ for b in value.__mro__ if public(b.__name__))
        for member in sorted(members):
            if inspect.isroutine(method := getattr(value, member, None)):
                surface[f"{name}.{member}"] = parameters(method)
    return surface


def python_surface():
    from typedraft.testing import ScriptedLLM

    surface = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            surface |= describe(f"{module.__name__}.{name}", getattr(module, name))
    llm = ScriptedLLM(["a"])
    result = llm.complete("", logprobs=0)
    for value in (result.usage, result.logprobs[0], llm.stats()):
        surface |= describe(type(value).__name__, type(value))
    # Only `compile` makes a Constraint, so its constructor is private.
    del surface["typedraft.Constraint"]
    return surface


def keywords():
    """Both kinds list what they know when they meet an unknown name."""
    from typedraft import LLM, ConfigError
    from typedraft.testing import ScriptedLLM

    def known(call):
        try:
            call(**{"#": 0})
        except ConfigError as error:
            return re.findall(r"\w+", str(error).partition("Known:")[2])

    request = known(lambda **options: ScriptedLLM([]).complete("", **options))
    return {"engine options": known(LLM), "request options": request}


def flags():
    surface = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        usage, _, options = text.getvalue().partition("\n\n")
        lines = re.findall(r"^  (-\S.*?)(?:  |$)", options, re.M)
        surface[command] = sorted(
            {f for line in lines for f in re.findall(r"--?[a-z][\w-]*", line)}
        )
        surface[command] += re.findall(r"^  ([a-z]+)\b", options, re.M)
        assert usage.startswith("usage")
    return surface


def http_surface(engine):
    from typedraft.server.protocols import body, chat

    paths = create_app(engine, ServerOptions(model_name="m")).openapi()["paths"]
    bodies = (chat.ChatRequest, chat.CompletionRequest, body.StructuredOutputs)
    routes = [f"{method} {path}" for path, methods in paths.items() for method in methods]
    return {
        "routes": sorted(route for route in routes if "/typedraft/" not in route),
        "fields with no effect": sorted(body.WITHOUT_EFFECT),
        **{kind.__name__: sorted(kind.model_fields) for kind in bodies},
    }


def surface(llm):
    return python_surface() | keywords() | flags() | http_surface(llm._engine)


if __name__ == "__main__":
    import tempfile

    from typedraft import LLM

    from jobs import save_fixed_model

    with tempfile.TemporaryDirectory() as folder, LLM(save_fixed_model(folder)) as opened:
        lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in surface(opened).items())
        print("{\n" + ",\n".join(lines) + "\n}")
