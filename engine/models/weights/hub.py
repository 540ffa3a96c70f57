"""Fetches a model's files from the Hugging Face hub, all of one commit."""

import contextlib
import glob
import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import (
    hf_hub_download,
    list_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.hf_api import RepoFile

from typedraft.decoding.errors import ModelError

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "vocab.json",
    "merges.txt",
    "model.safetensors.index.json",
]
TEMPLATE = "chat_template.jinja"


class HubModel:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._commit: str | None = None

    def small_files(self, *, with_code: bool) -> Path:
        """A complete earlier download needs no network, and cannot change under a job. A branch or
        tag that is asked for by name is looked up, if the hub answers."""
        cached = self._cached()
        if cached and not _may_move(self._revision):
            self._commit = cached.name
            if self._knows_its_template(cached) and not with_code:
                return cached
        try:
            folder = self.download([*SMALL_FILES, *["*.py"] * with_code])
        except ModelError:
            if cached is None:
                raise
            if not self._knows_its_template(cached):
                warnings.warn(
                    f"The cached files of {self._name!r} hold no chat template, and the hub did "
                    "not say whether it has one. Prompts get a plain form, as for a base model.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return cached
        if not self._knows_its_template(folder):
            with contextlib.suppress(Exception):  # the cache then records that there is none
                hf_hub_download(self._name, TEMPLATE, revision=folder.name)
        return folder

    def download(self, patterns: list[str]) -> Path:
        """The first download settles the commit."""
        try:
            if self._commit is None:
                config = hf_hub_download(self._name, "config.json", revision=self._revision)
                self._commit = Path(config).parent.name
            return Path(
                snapshot_download(self._name, revision=self._commit, allow_patterns=patterns)
            )
        except Exception as error:
            raise ModelError(f"Cannot load {self._name!r}: {explain(error)}") from error

    def size_of(self, names: Iterable[str]) -> int | None:
        """Of files that are not yet downloaded, if the hub says."""
        with contextlib.suppress(Exception):
            sizes = file_sizes(self._name, self._commit)
            return sum(sizes[name] for name in names)
        return None

    def _cached(self) -> Path | None:
        try:
            config = try_to_load_from_cache(self._name, "config.json", revision=self._revision)
        except ValueError:
            return None
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        needed = ("model*.safetensors", "tokenizer.*", "tokenizer_config.json")
        return folder if all(any(folder.glob(pattern)) for pattern in needed) else None

    def _knows_its_template(self, folder: Path) -> bool:
        """It is there, or is known not to exist. Another tool may have fetched only some files."""
        config = folder / "tokenizer_config.json"
        if any(folder.glob("chat_template.*")) or (
            config.exists() and b'"chat_template"' in config.read_bytes()
        ):
            return True
        return try_to_load_from_cache(self._name, TEMPLATE, revision=folder.name) is not None


def find_gguf(repository: str, kind: str, revision: str | None, room: float = math.inf) -> Path:
    """The first file of the model of that type, such as Q4_K_M, with all its parts downloaded.
    One of more than `room` bytes is refused before that."""
    ending = re.compile(rf"(^|[-._/]){re.escape(kind)}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)

    def choose(names: Iterable[str]) -> str | None:
        fitting = (name for name in names if ending.search(name) and "mmproj" not in name.lower())
        return min(fitting, key=lambda name: (len(name), name), default=None)

    cached = None
    with contextlib.suppress(Exception):  # it is not cached
        # With no patterns, it would demand every file of the repository.
        folder = Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
        name = choose(str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
        if name and all((folder / part).exists() for part in gguf_parts(name)):
            cached = folder / name
    if cached and not _may_move(revision):
        return cached
    try:
        sizes = {k: v for k, v in file_sizes(repository, revision).items() if k.endswith(".gguf")}
        totals = {x: sum(sizes.get(part, 0) for part in gguf_parts(x)) for x in sizes}
        if (name := choose(sizes)) and totals[name] <= room:
            parts = [*map(glob.escape, gguf_parts(name))]
            return Path(
                snapshot_download(repository, revision=revision, allow_patterns=parts), name
            )
    except Exception as error:
        if cached:
            return cached
        raise ModelError(f"Cannot load {repository!r}: {explain(error)}") from error
    if name is None:
        raise ModelError(f"{repository!r} has no {kind} file. It has: {', '.join(sizes)[:600]}.")
    fitting = [x for x in totals if totals[x] <= room and "mmproj" not in x.lower()]
    advice = f"{max(fitting, key=totals.__getitem__)} would fit" if fitting else "None would fit"
    raise ModelError(
        f"{name} needs {totals[name] / 1e9:.1f} GB, and {room / 1e9:.1f} GB are free. {advice}."
    )


def file_sizes(repository: str, revision: str | None) -> dict[str, int]:
    entries = list_repo_tree(repository, revision=revision, recursive=True)
    return {each.path: each.size for each in entries if isinstance(each, RepoFile)}


def _may_move(revision: str | None) -> bool:
    return revision is not None and not re.fullmatch("[0-9a-f]{40}", revision)


def gguf_parts(name: str) -> list[str]:
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]


def explain(error: Exception) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision."
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return "it is neither a folder nor a model on the hub. Check the spelling, or log in."
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return f"it is not a folder, is not cached, and the hub did not serve it ({reason})."
