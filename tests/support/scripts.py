"""Scripted models. A script maps the output so far to the logits of the tokens that it likes."""

import math
import time
from collections import Counter

import numpy as np

from typedraft.decoding import bitmask
from typedraft.engine.executors.cpu import CpuExecutor

from tiny import TURN_END


class Script:
    """Stands in for the forward pass. Masking, sampling and all else are the real ones."""

    def __init__(self, likes, delay=0.0):
        self.likes, self.delay = likes, delay
        self.vocabulary = None
        self.prompts = []

    def executor(script):
        class Scripted(CpuExecutor):
            def logits(self, spans):
                time.sleep(script.delay)
                paths = [x for span in spans for x in (span, *map(span.through, span.leaves))]
                return [script.row(span, row) for span in paths for row in span.rows]

        return Scripted

    def row(self, span, row):
        split, vocabulary = span.sampler.prompt_length, self.vocabulary
        prompt = list(span.tokens[:split])
        if prompt not in self.prompts:
            self.prompts.append(prompt)
        logits = np.zeros(vocabulary.size, np.float32)
        text = vocabulary.decode(span.tokens[split : row.position])
        for token, logit in self.likes(text, vocabulary, vocabulary.decode(prompt)).items():
            if isinstance(token, int) or token in vocabulary.ids:
                logits[vocabulary.ids.get(token, token)] = logit
        return np.where(bitmask.to_flags(row.mask)[: len(logits)], logits, np.float32("-inf"))


def says(answer, *, bytewise=False):
    """Writes `answer`, or what it returns for the prompt, and then ends."""

    def likes(text, vocabulary, prompt):
        whole = (answer(prompt.decode()) if callable(answer) else answer).encode()
        rest = whole[len(text) :] if whole.startswith(text) else b""
        pieces = [rest[:n] for n in range(1, 2 if bytewise else 20) if rest[:n] in vocabulary.ids]
        return {piece: 30 + 10 * len(piece) for piece in pieces} or {TURN_END: 30}

    return likes


def prefers(logits):
    return lambda *_: logits


class Replay:
    """A proposer that knows the answers."""

    def __init__(self, answer, delay=0.0, length=8):
        self.answer, self.delay, self.length = answer, delay, length
        self.calls = 0

    def propose(self, prompt, output):
        self.calls += 1
        time.sleep(self.delay)
        tokens = self.answer(prompt) if callable(self.answer) else self.answer
        return tokens[len(output) :][: self.length]


def drafting(proposer, **options):
    return {"method": "none", "proposer": proposer, "adaptive": False, **options}


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.free_blocks) == (0, 0, stats.total_blocks)


def weighs(replies):
    """A model that gives each reply its chance. `replies` may be a function of the prompt."""

    def likes(text, vocabulary, prompt):
        shown, _, begun = (prompt + text).rpartition(b"assistant\n")
        chances = Counter()
        for reply, chance in (replies(shown.decode()) if callable(replies) else replies).items():
            if (whole := reply.encode()).startswith(begun):
                rest = whole[len(begun) :]
                chances[next(iter(vocabulary.encode(rest)), TURN_END)] += chance
        ending = {TURN_END: 5, vocabulary.encode(b"}")[0]: 4}  # off its script
        return {token: 60 + math.log(chance) for token, chance in chances.items()} or ending

    return likes
