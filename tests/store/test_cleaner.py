"""What the cleaner deletes from a folder, and above all what it leaves."""

import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epd_proxy.cli import main
from epd_proxy.store.cleaner import MIN_IDLE_SECONDS, clean, clean_in_turn
from epd_proxy.store.entries import FILE_NAME, delete_if_unused, mark_used

GO_ON = threading.Event()
DAY = 24 * 3600


def put(folder, name, idle=DAY, read=None):
    """An entry of 100 bytes that was written `idle` seconds ago, and perhaps read since."""
    (folder / name).mkdir(exist_ok=True)
    (file := folder / name / FILE_NAME).write_bytes(bytes(100))
    os.utime(file, (time.time() - (idle if read is None else read), time.time() - idle))
    return file


def left(folder):
    return "".join(sorted(file.parent.name for file in folder.glob(f"*/{FILE_NAME}")))


@pytest.mark.parametrize(
    ("idle", "max_bytes", "expected"),
    [
        ([DAY, 3 * DAY, 2 * DAY], 300, "abc"),
        ([DAY, 3 * DAY, 2 * DAY], 299, "ac"),
        ([DAY, 3 * DAY, 2 * DAY], 100, "a"),
        ([DAY, 3 * DAY, 2 * DAY], 0, ""),
        ([DAY, 3 * DAY, 2 * DAY], None, "abc"),
        ([0, MIN_IDLE_SECONDS - 60, MIN_IDLE_SECONDS + 60], 0, "ab"),
        ([-DAY, DAY], 0, "a"),
    ],
)
def test_the_longest_unused_go_first(tmp_path, idle, max_bytes, expected):
    for name, seconds in zip("abc", idle, strict=False):
        put(tmp_path, name, seconds)
    report = clean(tmp_path, max_bytes, GO_ON)
    assert "".join(sorted(os.listdir(tmp_path))) == expected
    assert report == (100 * len(expected), len(expected), len(idle) - len(expected), 0)


def test_a_mark_or_a_workers_read_is_a_use(tmp_path):
    put(tmp_path, "a", 9 * DAY)
    put(tmp_path, "b", 9 * DAY, read=3600)
    put(tmp_path, "c", 9 * DAY, read=3 * DAY)
    assert mark_used(tmp_path, "a")
    assert not mark_used(tmp_path, "absent")
    clean(tmp_path, 0, GO_ON)
    assert left(tmp_path) == "ab"


def test_a_pass_never_sets_an_entrys_time_back(tmp_path, monkeypatch):
    file, look = put(tmp_path, "a", 9 * DAY, read=3 * DAY), os.lstat
    monkeypatch.setattr(os, "lstat", lambda path: (look(path), mark_used(tmp_path, "a"))[0])
    clean(tmp_path, 0, GO_ON)
    assert file.stat().st_mtime > time.time() - DAY


def test_nothing_but_embeddings_is_touched(tmp_path):
    (store := tmp_path / "store").mkdir()
    outside = put(tmp_path, "outside")
    (store / "linked").symlink_to(outside.parent)
    (store / "link").mkdir()
    (store / "link" / FILE_NAME).symlink_to(outside)
    (store / "folder" / FILE_NAME).mkdir(parents=True)
    (store / "being-written").mkdir()
    (store / FILE_NAME).write_text("?")
    shared = put(store, "shared")
    (shared.parent / "model.safetensors").write_text("?")
    before = set(tmp_path.rglob("*"))
    assert clean(store, 0, GO_ON) == (0, 0, 1, 0)
    assert set(tmp_path.rglob("*")) == before - {shared}


@pytest.mark.parametrize("name", ["../outside", "a\0"])
def test_an_identifier_cannot_lead_out_of_the_folder(tmp_path, name):
    with pytest.raises(OSError, match="not a file's name"):
        mark_used(tmp_path, name)


def test_an_entry_is_marked_or_deleted_but_never_both(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        for _ in range(300):
            file = put(tmp_path, "a")
            deleted = threads.submit(delete_if_unused, tmp_path, "a", time.time() - 60)
            if threads.submit(mark_used, tmp_path, "a").result():
                assert not deleted.result()
            assert deleted.result() != file.exists()


def test_cleaners_take_turns_and_share_a_report(tmp_path):
    put(tmp_path, "a")
    assert clean_in_turn(tmp_path, 150, GO_ON) == (100, 1, 0, 0)
    put(tmp_path, "b", 2 * DAY)
    assert clean_in_turn(tmp_path, 150, GO_ON) == (100, 1, 0, 0)
    assert left(tmp_path) == "ab"
    with (tmp_path / ".epd-proxy-cleaner").open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        assert clean_in_turn(tmp_path, 120, GO_ON) is None
    assert clean_in_turn(tmp_path, 120, GO_ON) == (100, 1, 1, 0)


@pytest.mark.parametrize("text", ["", "{", "7", "[1]", '["a",1,1]', "[1e99,10,1]", "\0\xff"])
def test_a_damaged_report_is_replaced(tmp_path, text):
    put(tmp_path, "a")
    (tmp_path / ".epd-proxy-cleaner").write_text(text)
    assert clean_in_turn(tmp_path, 1, GO_ON) == (0, 0, 1, 0)


def test_the_command(tmp_path, capsys):
    put(tmp_path, "a", 0)
    put(tmp_path, "b")
    assert main(["clean", str(tmp_path), "--max-bytes", "0"]) == 0
    assert left(tmp_path) == "a"
    assert "1 remain (100 bytes). They may have been used" in capsys.readouterr().out
    assert main(["clean", str(tmp_path / "absent"), "--max-bytes", "0"]) != 0
    assert "No such file" in capsys.readouterr().err
