"""The program that test_two_hosts.py runs on the first host. Its argument names what to check.

To have a fault made, it prints its name, and waits for a line.
"""

import json
import logging
import os
import shutil
import sys
import time
from unittest import mock

import psutil
import pytest
import ray

from typedraft import LLM, EngineClosedError, ModelError, ray_data

from hosts import ADDRESSES, DISCOVERY
from serving import eventually

ROWS = {n: f"The quick brown fox {n} jumps over the lazy dog. " * 3 for n in range(300)}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 9, "maxItems": 12}
EXACT = {"dtype": "float32", "max_num_seqs": 4, "kv_cache_memory_bytes": 20_000_000}
ON_RAY = {"distributed_executor_backend": "ray", **EXACT}


def ask_for(fault):
    print(f"FAULT {fault}", flush=True)
    input()


def answers(llm, count=6):
    return llm.generate([*ROWS.values()][:count], schema=SCHEMA, progress=False)


def actors():
    alive = [each for each in ray._private.state.actors().values() if each["State"] == "ALIVE"]
    return sorted(
        each["Address"]["IPAddress"] for each in alive if each["ActorClassName"] == "_Actor"
    )


def outputs():
    with LLM("model", **EXACT) as llm:
        wanted = answers(llm)
    for split in ("data_parallel_size", "tensor_parallel_size", "pipeline_parallel_size"):
        with LLM("model", **{split: 2}, **ON_RAY) as llm:
            assert answers(llm) == wanted and actors() == [*ADDRESSES], (split, actors())
            ranks = [p for p in psutil.process_iter() if p.name().startswith("ray::_Actor")]
            for process in (psutil.Process(), *ranks):
                ends = [each.laddr.ip for each in process.net_connections()]
                assert ends.count("::") + ends.count("0.0.0.0") <= 1, ends  # Ray's own port
        eventually(lambda: not actors())
    with LLM("model", disaggregated_prefill=True, **ON_RAY) as llm:
        assert answers(llm) == wanted and llm.stats().transferred_tokens
        assert actors() == [ADDRESSES[1]]
    dataset = ray.data.from_items([{"n": n, "text": ROWS[n]} for n in range(6)])
    options = {"schema": SCHEMA, "model": "model", "engine_options": EXACT, "batch_size": 2}
    rows = ray_data.extract(dataset, "text", replicas=2, cpus=0.6, **options).take_all()
    with LLM("model", **EXACT) as llm:
        wanted = [llm.extract(ROWS[n], schema=SCHEMA).value for n in range(6)]
    assert [json.loads(row["value"]) for row in sorted(rows, key=lambda row: row["n"])] == wanted
    with pytest.raises(ModelError, match=f"On the Ray node {ADDRESSES[1]}"):
        LLM(shutil.copytree("model", "/tmp/model"), data_parallel_size=2, **ON_RAY)


def faults(fault):
    """Replicas and ranks meet it at the same time."""
    with LLM("model", **EXACT) as llm:
        wanted = answers(llm, len(ROWS))
    with (
        LLM("model", data_parallel_size=2, **ON_RAY) as replicas,
        LLM("model", tensor_parallel_size=2, **ON_RAY) as ranks,
    ):
        assert actors() == sorted(ADDRESSES * 2), actors()
        job = replicas.map(ROWS, schema=SCHEMA)
        stream = ranks.stream("Go.", max_tokens=900, ignore_eos=True, temperature=1)
        done, _ = [next(job) for _ in range(9)], next(stream)
        lost = [*replicas._engine.loop._replicas]
        ask_for(fault)
        started = time.monotonic()
        with pytest.raises(EngineClosedError, match="rank"):
            list(stream)
        assert time.monotonic() - started < 30
        assert sorted((key, result.value) for key, result in [*done, *job]) == [*enumerate(wanted)]
        now = replicas._engine.loop._replicas
        eventually(lambda: len(now) == 2 and set(now) != set(lost), 30)
        assert answers(replicas) == wanted[:6]


logging.basicConfig(format="%(asctime)s %(message)s")
logging.getLogger("typedraft").setLevel("INFO")
os.chdir("/mnt")
mock.patch(DISCOVERY, return_value=ADDRESSES[0]).start()
ray.init(logging_level="ERROR")
# Until it has missed enough heartbeats, Ray places actors on the node that an earlier check lost.
eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == len(ADDRESSES), 90)
outputs() if sys.argv[1] == "outputs" else faults(sys.argv[1])
