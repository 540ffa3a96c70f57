"""Prometheus metrics, under vLLM's names with the prefix `typedraft:`."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from typedraft.engine.handle import Loop, Sink
from typedraft.engine.request import Output, Request, Stats, Update

SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class MeteredLoop:
    """A loop that observes each request as it ends."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        registry = self._registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"typedraft:{name}_seconds", meaning, buckets=SECONDS, registry=registry
            )

        self._first = histogram("time_to_first_token", "From arrival to the first sampled token.")
        self._between = histogram("inter_token_latency", "Each request's mean time for a token.")
        self._queue = histogram("request_queue_time", "From arrival to the first step.")
        self._whole = histogram("e2e_request_latency", "From arrival to the last token.")
        self._ended = Counter(
            "typedraft:request_success",
            "Finished requests.",
            ["finished_reason"],
            registry=registry,
        )

    def check_open(self) -> None:
        self._loop.check_open()

    def is_stuck(self) -> bool:
        return self._loop.is_stuck()

    def submit(self, request: Request, sink: Sink) -> None:
        started = time.monotonic()

        def observed(update: Update) -> None:
            if update.output:
                self._observe(update.output, time.monotonic() - started)
            sink(update)

        self._loop.submit(request, observed)

    def abort(self, request: int) -> None:
        self._loop.abort(request)

    def stats(self) -> Stats:
        return self._loop.stats()

    def close(self) -> None:
        self._loop.close()

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats()
        used = 1 - stats.free_blocks / stats.total_blocks
        for name, meaning, value in (
            ("num_requests_running", "Requests in the batch.", stats.running),
            ("num_requests_waiting", "Requests in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The share of KV blocks that requests hold, up to 1.", used),
        ):
            yield GaugeMetricFamily(f"typedraft:{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("generation_tokens", "Output tokens.", stats.output_tokens),
            ("forced_tokens", "Output tokens that a grammar dictated.", stats.forced_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up.", stats.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", stats.cached_tokens),
            ("num_preemptions", "Requests put back in the queue.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Guesses verified.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses that were right.", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"typedraft:{name}", meaning, value)
        by_position = CounterMetricFamily(
            "typedraft:spec_decode_num_accepted_tokens_per_pos",
            "Right guesses, by their position in the draft.",
            labels=["position"],
        )
        for position, counts in enumerate(stats.acceptance_by_position):
            by_position.add_metric([str(position)], counts.accepted)
        yield by_position
        for word, seconds in (
            ("spent", stats.seconds_spent_by_proposer),
            ("saved", stats.seconds_saved_by_proposer),
        ):
            name, meaning = (
                f"typedraft:spec_decode_{word}_seconds",
                f"Time that drafts have {word}.",
            )
            family = CounterMetricFamily(name, meaning, labels=["proposer"])
            for proposer, value in seconds.items():
                family.add_metric([proposer], value)
            yield family

    def _observe(self, output: Output, seconds: float) -> None:
        self._ended.labels(output.finish_reason).inc()
        if (usage := output.usage).first_token_seconds and output.finish_reason != "error":
            self._first.observe(usage.first_token_seconds)
            self._queue.observe(usage.queue_seconds)
            self._whole.observe(seconds)
            decoding = usage.total_seconds - usage.first_token_seconds
            self._between.observe(decoding / max(usage.output_tokens - 1, 1))
