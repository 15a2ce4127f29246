import os
import stat
import threading

import pytest

from vkpass import UsageError
from vkpass.reporting.files import read_json, read_text, write_atomically

DOCUMENT = '{\n "größe": [1.5e-3, true, null, "a\\u00e9"],\n "b": {"c": -12}\n}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_marks_and_line_ends_read_like_a_clean_file(tmp_path, encoding, line_end):
    path = tmp_path / "f"
    path.write_bytes(DOCUMENT.replace("\n", line_end).encode(encoding))
    assert read_text(path, 1000) == DOCUMENT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"{\n<<<<<<< HEAD\r\n", "line 2 is a merge-conflict marker"),
        (b'{"a": "\xff"}', "not UTF-8 text"),
        (b'{"a": 1, "a": 2}', "duplicate key 'a'"),
        (b'{"a": NaN}', "NaN is not a JSON value"),
        (b'{"a" 1}', "not valid JSON"),
        (b"hello", "not valid JSON"),
        (b"[" * 200_000, "nested too deeply"),
        (b" " * (2**20 + 1), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(UsageError, match=rf"bad\.json: .*{cause}"):
        read_json(path, 2**20)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = tmp_path / "cut.json"
    for length in range(1, len(DOCUMENT)):
        path.write_text(DOCUMENT[:length], encoding="utf-8")
        with pytest.raises(UsageError, match=r"cut\.json: truncated"):
            read_json(path, 1000)


def test_a_missing_file_and_a_folder_are_usage_errors(tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(UsageError, match=f"cannot read .*{path.name}"):
            read_text(path, 10)
    with pytest.raises(UsageError, match=r"cannot write .*directory"):
        write_atomically(tmp_path, "text")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left"), UsageError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_an_interrupted_write_leaves_the_old_file_and_no_other(
    tmp_path, monkeypatch, fault, raised
):
    def fail(descriptor):
        raise fault

    path = tmp_path / "baseline.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_makes_folders_and_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "new" / "folder" / "real", tmp_path / "link"
    write_atomically(real, "old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_atomically(link, "größe")
    assert link.is_symlink()
    assert real.read_text(encoding="utf-8") == "größe"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=write_atomically, args=(pipe, "text"), daemon=True).start()
    assert read_text(pipe, 4) == "text"
    assert pipe.is_fifo()
