import json
import os
import shutil

import pytest

from timeloom.pipeline import DataError, TimeloomError, UsageError
from timeloom.pipeline.artifacts import Manifest, drafting, read_manifest
from timeloom.pipeline.storage import Location, redact


class Note(Manifest):
    kind: str = "note"
    format_version: int = 1


def write(folder, text, overwrite=False):
    with drafting(folder, Note, overwrite) as draft:
        for name in ("a/one.parquet", "two.parquet", "_SUCCESS"):
            (draft.folder / name).write(text)
        draft.publish(Note())


def read(folder):
    return [(Location.of(folder) / name).read() for name in read_manifest(folder, Note).files]


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    return str(tmp_path / "out [1]::x") if request.param == "disk" else f"memory://{tmp_path.name}/out"


def test_output_is_only_replaced_on_request(folder):
    write(folder, b"old")
    with pytest.raises(UsageError, match="--overwrite"):
        write(folder, b"new")
    assert read(folder) == [b"old"] * 2
    write(folder, b"new", overwrite=True)
    assert read(folder) == [b"new"] * 2
    assert len(Location.of(folder).files()) == 3


def test_a_failure_leaves_nothing_behind(folder):
    with pytest.raises(ZeroDivisionError), drafting(folder, Note, False) as draft:
        (draft.folder / "one.parquet").write(b"%d" % (1 // 0))
    assert not Location.of(folder).exists()


@pytest.mark.parametrize("earlier", [None, b"old"])
def test_a_kill_at_any_moment_leaves_the_old_or_the_new_and_a_rerun_works(tmp_path, monkeypatch, earlier):
    out, moments = tmp_path / "out", []
    if earlier:
        write(out, earlier)

    def snapshot(real):
        def act(*arguments, **options):
            moments.append(shutil.copytree(out, tmp_path / f"moment-{len(moments)}"))
            return real(*arguments, **options)

        return act

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", snapshot(os.replace))
        patch.setattr(os, "remove", snapshot(os.remove))
        write(out, b"new", overwrite=True)
    assert len(moments) >= 8
    for moment in moments:
        is_published = (moment / "manifest.json").exists()
        assert is_published or not earlier
        assert not is_published or read(moment) in ([earlier] * 2, [b"new"] * 2)
        write(moment, b"again", overwrite=is_published)
        assert read(moment) == [b"again"] * 2
        assert len(Location.of(moment).files()) == 3


def test_overwriting_spares_what_is_not_ours(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    write(tmp_path, b"one", overwrite=True)
    write(tmp_path, b"two", overwrite=True)
    assert (tmp_path / "thesis.txt").read_text() == "mine"
    (tmp_path / "logs.parquet").write_text("mine")
    with pytest.raises(UsageError, match=r"not part of a Timeloom note \(logs.parquet\)"):
        write(tmp_path, b"three", overwrite=True)


def test_another_kind_of_artifact_is_not_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text('{"kind": "dataset"}')
    with pytest.raises(UsageError, match="holds a dataset"):
        write(tmp_path, b"", overwrite=True)


def test_the_later_of_two_writers_wins_whole(tmp_path):
    with drafting(tmp_path, Note, False) as first:
        write(tmp_path, b"second")
        (first.folder / "one.parquet").write(b"first")
        with pytest.raises(TimeloomError, match="another run"):
            first.publish(Note())
    assert read(tmp_path) == [b"second"] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"files": {"../elsewhere": 1}}, "outside the folder"),
        ({"files": {"gone.parquet": 1}}, "gone.parquet is missing"),
        ({"files": "many"}, "is damaged: files"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(tmp_path, change, message):
    (tmp_path / "manifest.json").write_text(json.dumps({"kind": "note", "format_version": 1} | change))
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    write(tmp_path, b"whole")
    next(tmp_path.glob("two*")).write_bytes(b"w")
    with pytest.raises(DataError, match=r"two-\w+\.parquet has 1 bytes, not 5"):
        read(tmp_path)


def test_two_writers_of_one_file_do_not_mix(tmp_path, monkeypatch):
    file, move = Location.of(tmp_path / "policy.onnx"), os.replace

    def interrupted(source, target):
        monkeypatch.undo()
        file.write(b"second")
        move(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    file.write(b"first, and longer")
    assert (file.read(), os.listdir(tmp_path)) == (b"first, and longer", ["policy.onnx"])  # noqa: PTH208


def test_credentials_are_not_shown():
    assert redact("no s3://key:se/cr+et@bucket/a?token=abc here") == "no s3://***@bucket/a?*** here"
