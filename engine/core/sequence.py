"""A request in flight. Its output grows only here, one token at a time, under the stop rules."""

import logging
import time
from dataclasses import dataclass

from typedraft.decoding.errors import ModelError, TypedraftError
from typedraft.decoding.repetition import LoopWatch
from typedraft.decoding.sampler import Sampler, TokenLogprob
from typedraft.decoding.text import OutputText
from typedraft.decoding.vocabulary import Vocabulary
from typedraft.draft_models.walk import Advance
from typedraft.engine.core.block_pool import BlockTable
from typedraft.engine.core.scheduler import Scheduled
from typedraft.engine.request import FinishReason, Output, Request, Update, Usage
from typedraft.grammars.cursor import Cursor
from typedraft.grammars.matcher import Matcher

_log = logging.getLogger(__name__)


class Sequence(Scheduled):
    def __init__(
        self,
        request: Request,
        matcher: Matcher | None,
        vocabulary: Vocabulary,
        max_length: int,
    ) -> None:
        params, source = request.params, request.grammar and request.grammar.source
        super().__init__(request.prompt.tokens.copy(), (0, 0), BlockTable.of(request.prompt))
        self.request = request
        self.max_length = min(max_length, len(self.tokens) + (params.max_tokens or max_length))
        self.cursor = Cursor(vocabulary, matcher, params)
        if source and source.may_be_ambiguous:
            self.cursor.time.put_on_probation()
        self.sampler = Sampler(params, request.noise_key, len(self.tokens), request.top_logprobs)
        self.usage = Usage(prompt_tokens=len(self.tokens))
        self.finished = False
        self._output = Output(usage=self.usage)
        self._pieces = vocabulary.pieces
        opens_with_space = vocabulary.leading_space and request.starts_text and not matcher
        opens_with_space |= bool(source and source.after_space)
        self._text = OutputText(params.stop or (), drop_leading_space=opens_with_space)
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._loops = None
        if params.max_tokens is None and not params.ignore_eos:
            self._loops = LoopWatch(source.repeats if source else 0)
        self._deltas: list[str] = []
        self._sent = self._sent_logprobs = 0
        self._arrival = time.monotonic()

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._arrival

    def open(self) -> None:
        """Appends the tokens that the grammar begins with."""
        self.extend(None, self.advance(None))

    def commit(self, sample: TokenLogprob, drafted: Advance | None = None) -> None:
        """Appends a sampled token and the tokens that it forces."""
        if self.cursor.is_end(sample.token_id):
            self._append(sample, as_text=False)
            self.finish("stop", whole=True)
        elif drafted and drafted.token == sample.token_id:
            self.cursor = drafted.cursor
            self.cursor.time.earn()
            self.extend(sample, drafted.forced)
        else:
            self.extend(sample, self.advance(sample))

    def note_kept(self, share: float) -> None:
        """Of the token that comes next."""
        self._output.kept[self.usage.output_tokens] = share

    def advance(self, sample: TokenLogprob | None) -> list[int]:
        """The grammar's half of a commit. It touches only the cursor, so any thread may run it."""
        self.cursor.time.earn()
        forced = self.cursor.advance(sample and sample.token_id)
        if len(self.tokens) + bool(sample) + len(forced) < self.max_length:
            self.cursor.mask()
        return forced

    def extend(self, sample: TokenLogprob | None, forced: list[int]) -> None:
        has_top = self.request.top_logprobs
        run = [TokenLogprob(token, 0.0, ((token, 0.0),) if has_top else ()) for token in forced]
        run = [sample, *run] if sample else run
        for entry in run:
            self.usage.forced_tokens += entry is not sample
            if self._append(entry):
                self.finish("stop")
                return
            if len(self.tokens) == self.max_length and entry is not run[-1]:
                self.finish("length")
                return
        if self.cursor.is_done():
            self.finish("stop", whole=True)
        elif len(self.tokens) == self.max_length or self._is_looping(run):
            self.finish("length")

    def finish(
        self, reason: FinishReason, *, whole: bool = False, error: TypedraftError | None = None
    ) -> None:
        self.finished = True
        self._deltas.append(self._text.flush())
        output = self._output
        output.text = "".join(self._deltas)
        output.token_ids = self.tokens[self.usage.prompt_tokens :]
        output.finish_reason, output.whole, output.error = reason, whole, error
        self.usage.cached_tokens = min(self.cached_tokens or 0, self.usage.prompt_tokens)
        self.usage.total_seconds = self.age_seconds

    def take_update(self) -> Update | None:
        if not (self.finished or self.request.stream):
            return None
        delta, self._sent = "".join(self._deltas[self._sent :]), len(self._deltas)
        if not (delta or self.finished):
            return None
        logprobs = self._output.logprobs[self._sent_logprobs :] if self.request.stream else []
        self._sent_logprobs += len(logprobs)
        output = self._output if self.finished else None
        return Update(self.request.id, delta, output, tuple(logprobs))

    def _is_looping(self, run: list[TokenLogprob]) -> bool:
        looping = self._loops is not None and self._loops.add([entry.token_id for entry in run])
        self._output.looped = looping and self.usage.output_tokens >= self.request.params.min_tokens
        return self._output.looped

    def _append(self, entry: TokenLogprob, *, as_text: bool = True) -> bool:
        """Says whether a stop string or stop token ends the output here."""
        params, token = self.request.params, entry.token_id
        self.tokens.append(token)
        self.usage.output_tokens += 1
        if self.request.top_logprobs is not None:
            self._output.logprobs.append(entry)
        may_stop = self.usage.output_tokens > params.min_tokens
        if not as_text or (may_stop and token in self._stop_ids):
            return True
        delta, stopped = self._text.add(self._pieces[token], may_stop=may_stop)
        self._deltas.append(delta)
        return stopped


@dataclass(slots=True)
class FailingAlone:
    """Ends one request, and lets the others go on. A class takes a third of a generator's time."""

    sequence: Sequence

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or isinstance(error, KeyboardInterrupt):
            return False
        if not isinstance(error, TypedraftError):  # a Rust panic is not even an Exception
            _log.error("Request %d failed", self.sequence.request.id, exc_info=error)
            error = ModelError(f"The engine failed on this request: {error!r}")
        self.sequence.finish("error", error=error.with_traceback(None))  # frames hold the engine
        return True
