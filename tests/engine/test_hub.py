"""The hub's cache, with a folder that stands in for the hub."""

import fnmatch
import shutil

import pytest

from typedraft.engine.models.weights import hub
from typedraft.engine.models.weights.checkpoint import Checkpoint

OLD, NEW = "a" * 40, "b" * 40


class FakeHub:
    def __init__(self, model, cache):
        self.model, self.cache = model, cache
        self.latest, self.cached_main, self.online, self.calls = OLD, OLD, True, 0

    def snapshot(self, name, revision, allow_patterns):
        self.calls += 1
        if not self.online:
            raise ConnectionError("offline")
        if revision in (None, "main"):
            revision = self.cached_main = self.latest
        for path in self.model.rglob("*.*"):
            relative = path.relative_to(self.model)
            if any(fnmatch.fnmatch(str(relative), pattern) for pattern in allow_patterns):
                (self.cache / revision / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, self.cache / revision / relative)
        return self.cache / revision

    def download(self, name, file, revision):
        return self.snapshot(name, revision, [file]) / file

    def look(self, name, file, revision):
        path = self.cache / (self.cached_main if revision in (None, "main") else revision) / file
        return str(path) if path.exists() else None


@pytest.fixture
def fake(model, tmp_path, monkeypatch):
    served = shutil.copytree(model, tmp_path / "hub")
    (served / "additional_chat_templates").mkdir()
    (served / "additional_chat_templates/tool_use.jinja").write_text("tools")
    fake = FakeHub(served, tmp_path / "cache")
    monkeypatch.setattr(hub, "snapshot_download", fake.snapshot)
    monkeypatch.setattr(hub, "hf_hub_download", fake.download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", fake.look)
    fake.snapshot("", None, ["*.json", "*.safetensors"])
    return fake


def test_a_partial_cache_is_completed_from_its_own_commit_and_then_needs_no_hub(fake):
    fake.latest = NEW
    folder = Checkpoint("owner/name").folder
    assert folder.name == OLD and len([*folder.rglob("*.jinja")]) == 2
    fake.calls = 0
    assert Checkpoint("owner/name").weights_folder == folder and not fake.calls


def test_a_template_that_may_be_missing_is_not_lost_in_silence(fake):
    fake.online = False
    with pytest.warns(RuntimeWarning, match="no chat template"):
        Checkpoint("owner/name")


def test_a_branch_that_is_asked_for_is_looked_up_and_all_files_are_of_one_commit(fake):
    fake.latest = NEW
    checkpoint = Checkpoint("owner/name", "main")
    fake.latest = "c" * 40
    assert checkpoint.weights_folder.name == NEW
    fake.online = False
    assert Checkpoint("owner/name", "main").weights_folder.name == NEW
