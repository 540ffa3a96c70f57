"""The training loop: a steady rate while the rows kept back improve, and then a falling one."""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import torch
from tqdm.auto import tqdm

from typedraft._learning.progress import Progress
from typedraft._learning.student import Student
from typedraft._learning.training_rows import TrainingRow
from typedraft.decoding.errors import ModelError
from typedraft.decoding.prompt import shared_length

STEP_TOKENS, MOST_STEP_ROWS = 200, 6
"""Long rows go fewer to a step. With a few hundred rows, more steps teach more."""
WARM_UP_STEPS, SORTED_STEPS = 10, 4
PATIENCE = 2
"""Epochs without a better loss on the rows kept back, after which the last one begins."""


def train(
    student: Student,
    lessons_for: Callable[[int, bool], Sequence[TrainingRow]],
    kept_back: Sequence[TrainingRow],
    *,
    epochs: int,
    rate: float,
    seed: int,
    saved: Path,
    job: str,
    progress: bool,
) -> int:
    """Returns how many epochs it ran. `lessons_for` takes an epoch, and whether that is the
    last."""
    optimizer = torch.optim.AdamW(student.weights, lr=rate, fused=True)
    state = {"epoch": 0, "step": 0, "epochs": epochs, "best": float("inf"), "best_epoch": 0}
    with (
        Progress(saved, job, student.weights, optimizer, state) as kept,
        _lanes_of(student) as lanes,
    ):
        while (epoch := int(state["epoch"])) < state["epochs"]:
            is_last = epoch + 1 == state["epochs"]
            steps = _steps(lessons_for(epoch, is_last), random.Random(f"{seed}/{epoch}"))
            title, first = f"Learning, epoch {epoch + 1}", int(state["step"])
            for step in tqdm(
                range(first, len(steps)), title, unit="step", disable=None if progress else True
            ):
                rising = 1 if epoch else min((step + 1) / WARM_UP_STEPS, 1)
                falling = 1 - step / len(steps) if is_last else 1
                optimizer.param_groups[0]["lr"] = rate * rising * falling
                _add_gradients(student, lanes, steps[step])
                with kept.changing():
                    optimizer.step()
                    state["step"] = step + 1
            may_stop = kept_back and state["epochs"] > PATIENCE + 2 and not is_last
            loss = _loss_on(student, lanes, kept_back) if may_stop else None
            with kept.changing():
                if loss is not None and loss < state["best"]:
                    state |= {"best": loss, "best_epoch": epoch}
                elif loss is not None and epoch - state["best_epoch"] >= PATIENCE:
                    state["epochs"] = epoch + 2
                state |= {"epoch": epoch + 1, "step": 0}
    return int(state["epochs"])


def own_tokens(lessons: Sequence[TrainingRow]) -> float:
    """Of the average lesson, without the instructions that all share."""
    shared = shared_length([lesson.tokens for lesson in lessons])
    return max(statistics.fmean(len(lesson.tokens) for lesson in lessons) - shared, 1)


def step_rows(lessons: Sequence[TrainingRow]) -> int:
    """Even where it can be, so that two lanes have the same work."""
    return min(max(2 * round(STEP_TOKENS / own_tokens(lessons) / 2), 1), MOST_STEP_ROWS)


def _steps(lessons: Sequence[TrainingRow], chance: random.Random) -> list[Sequence[TrainingRow]]:
    """A step's rows are about as long as each other, so that no lane waits long."""
    rows, shuffled, steps = step_rows(lessons), chance.sample(lessons, len(lessons)), []
    for start in range(0, len(shuffled), size := rows * SORTED_STEPS):
        alike = sorted(shuffled[start : start + size], key=lambda lesson: len(lesson.tokens))
        steps += [alike[n : n + rows] for n in range(0, len(alike), rows)]
    return [*chance.sample(steps, len(steps))]


@contextlib.contextmanager
def _lanes_of(student: Student) -> Iterator[Executor]:
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if student.lanes == 1 else 1)
    try:
        with ThreadPoolExecutor(student.lanes) as lanes:
            yield lanes
    finally:
        torch.set_num_threads(threads)


def _shares(student: Student, lessons: Sequence[TrainingRow]) -> list[Sequence[TrainingRow]]:
    return [lessons[lane :: student.lanes] for lane in range(min(student.lanes, len(lessons)))]


def _add_gradients(student: Student, lanes: Executor, lessons: Sequence[TrainingRow]) -> None:
    choices, weights = sum(len(lesson.choices) for lesson in lessons), student.weights

    def gradients(own: Sequence[TrainingRow]) -> list[Sequence[torch.Tensor]]:
        losses = (loss / choices for loss in student.losses(own))
        return [torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses]

    parts = [part for own in lanes.map(gradients, _shares(student, lessons)) for part in own]
    for weight, first, *others in zip(weights, *parts, strict=True):
        weight.grad = reduce(torch.Tensor.add_, others, first)
    if not torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).isfinite():
        raise ModelError("Training diverged. Lower the learning rate.")


def _loss_on(student: Student, lanes: Executor, lessons: Sequence[TrainingRow]) -> float:
    def loss(own: Sequence[TrainingRow]) -> float:
        with torch.no_grad():
            return sum(each.item() for each in student.losses(own))

    return sum(lanes.map(loss, _shares(student, lessons)))
