"""The server under load, at its limits, and when it is stopped or its core dies."""

import http.client
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tiny
from serving import KEY, alive, eventually, serving

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
SCHEMAS = [None, {"enum": ["red", "green"]}, {"type": "array", "items": {"type": "boolean"}}]
LONG = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=16384)


def send(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = body if isinstance(body, str) else json.dumps(body)
    connection.request("POST", CHAT, data, {"Authorization": f"Bearer {KEY}"})
    return connection


def chunks(response):
    return (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))


def test_two_thousand_requests_from_64_clients(model, llm):
    def body_of(kind):
        form = {"guided_json": SCHEMAS[kind % 3]}
        messages = [{"role": "user", "content": f"Ada lives in London {kind}. " * (1 + kind % 5)}]
        return {"messages": messages, "temperature": 0.8, "seed": kind, "max_tokens": 12, **form}

    def solo(kind):
        body = body_of(kind)
        messages, schema = body.pop("messages"), body.pop("guided_json")
        return llm.complete(messages, schema=schema, describe_schema=False, **body).text

    answers = [*map(solo, range(30))]

    def client(number):
        chance = random.Random(number)
        kind, fate = chance.randrange(30), chance.random()
        if fate < 0.1:
            connection = send(server, LONG | {"stream": fate < 0.05})
            time.sleep(chance.random() / 20)
        elif fate < 0.2:
            bad = ['{"messages": ', "[]", {**LONG, "guided_json": {"$ref": f"#/{number}"}}]
            connection = send(server, chance.choice(bad))
            assert connection.getresponse().status == 400
        else:
            connection = send(server, body_of(kind) | {"stream": fate < 0.6})
            assert (response := connection.getresponse()).status == 200
            time.sleep(0.3 * (fate < 0.25))  # a slow reader
            if fate < 0.6:
                text = "".join(
                    c["choices"][0]["delta"].get("content", "") for c in chunks(response)
                )
            else:
                text = json.load(response)["choices"][0]["message"]["content"]
            assert text == answers[kind]
        connection.close()

    with serving(model, "--kv-cache-memory-bytes", 8_000_000) as server:
        processes, memory = [server.process, *server.process.children()], []
        for half in (range(1000), range(1000, 2000)):
            with ThreadPoolExecutor(64) as pool:
                list(pool.map(client, half))
            server.wait_until_idle()
            memory.append(sum(process.memory_info().rss for process in processes))
        assert memory[1] - memory[0] < 25_000_000


def test_limits_a_long_prompt_and_draining(model):
    with serving(model, "--max-requests", 2, "--max-num-batched-tokens", 32) as server:
        [core] = server.process.children()
        running = send(server, LONG | {"logprobs": True})
        stream = chunks(running.getresponse())
        prompt = [{"role": "user", "content": "qz" * 4000}]
        with ThreadPoolExecutor(1) as pool:
            long = send(server, {"messages": prompt, "max_tokens": 1})
            answer = pool.submit(long.getresponse)
            eventually(lambda: server.metric("num_requests_running") == 2)
            assert server.http.post(CHAT, json=LONG).status_code == 429
            meanwhile = sum(1 for _ in iter(lambda: next(stream) and answer.done(), True))
        # The prompt takes 250 steps, and the stream is in each.
        assert answer.result().status == 200 and meanwhile > 100
        running.close()
        server.wait_until_idle()

        last = send(server, LONG | {"max_tokens": 2000}).getresponse()
        for process in (server.process, core):  # as a service manager does
            process.send_signal(signal.SIGTERM)
        assert [*chunks(last)][-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0 and not alive([core])


def test_if_the_core_dies_clients_get_errors_and_the_server_exits(model):
    with serving(model) as server:
        [core] = server.process.children()
        response = send(server, LONG).getresponse()
        core.kill()
        assert [*chunks(response)][-1]["error"]["code"] == "engine_stopped"
        assert server.http.get("/health").status_code == 503
        assert server.http.post(CHAT, json=LONG).status_code == 503
        assert server.process.wait(30) == 1


def test_the_core_does_not_outlive_a_killed_server(model):
    with serving(model) as server:
        children = server.process.children(recursive=True)
        listening = [
            c.laddr.ip for c in server.process.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert listening == ["127.0.0.1"]
        server.process.kill()
        eventually(lambda: not alive(children))


def test_what_outlasts_the_drain_gets_an_error_in_openais_shape(model):
    with serving(model, "--drain-seconds", 1) as server:
        slow = LONG | {"n": 32}
        stream, whole = send(server, slow).getresponse(), send(server, slow | {"stream": False})
        eventually(lambda: server.metric("num_requests_running") == 64)
        server.process.send_signal(signal.SIGTERM)
        assert [*chunks(stream)][-1]["error"]["code"] == "engine_stopped"
        response = whole.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "engine_stopped")
        assert server.process.wait(30) == 0


def test_health_fails_while_the_core_is_silent(model):
    with serving(model) as server:
        [core] = server.process.children()
        core.suspend()
        try:
            eventually(lambda: server.http.get("/health").status_code == 503)
        finally:
            core.resume()
        eventually(lambda: server.http.get("/health").status_code == 200)
