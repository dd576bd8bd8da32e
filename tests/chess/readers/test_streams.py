import bz2
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import pytest
import zstandard

from cm6.chess.readers.batches import find_games, game_batches
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.streams import MAX_LINE, read_lines
from cm6.errors import UserError
from tests.chess.readers.play import rows_of_pgn
from tests.chess.readers.test_games import GAME, TWO


def read(*paths):
    (batch,) = game_batches(find_games(paths))
    replayed = batch.replay()
    assert not replayed.tally.skipped
    return encode(replayed.lines).x.tolist()


def two_frames_with_a_long_window(data):
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    stream = packer.compressobj()
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # as pzstd writes before each frame
    return skippable + zstandard.compress(data[:50]) + stream.compress(data[50:]) + stream.flush()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_a_mac_zips_it(data):
    members = {"a/": "", "a/1.pgn": data[: len(GAME)], "README": "Hi", "__MACOSX/a/._1.pgn": b"\0\5"}
    return zipped(members | {"a/2.PGN": data[len(GAME) :]})


PACKERS = {
    ".pgn.zst": two_frames_with_a_long_window,
    ".pgn.gz": gzip.compress,
    ".PGN.BZ2": bz2.compress,
    ".pgn.xz": lzma.compress,
    ".zip": as_a_mac_zips_it,
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_reads_as_its_text_and_one_that_is_cut_off_is_refused(tmp_path, suffix):
    packed, path = PACKERS[suffix](TWO.encode()), tmp_path / f"games{suffix}"
    path.write_bytes(packed)
    assert read(path) == read(tmp_path) == rows_of_pgn(TWO).x.tolist()
    for damaged in (packed[:-5], packed[: len(packed) // 2], b"<html>Not found</html>"):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"{path} is cut off or damaged"):
            read(path)


@pytest.mark.parametrize(
    "content",
    [
        TWO.replace("One", "Réti").replace("\n", "\r\n").encode("latin-1"),
        TWO.replace("\n", "\r").encode(),
        GAME.strip().encode("utf-8-sig") + TWO.removeprefix(GAME).strip().encode("utf-8-sig"),
    ],
)
def test_line_ends_encodings_of_names_and_cat_do_no_harm(tmp_path, content):
    (tmp_path / "games.pgn").write_bytes(content)
    assert read(tmp_path / "games.pgn") == rows_of_pgn(TWO).x.tolist()


def encrypted(archive):
    flags = archive.index(b"PK\1\2") + 8
    return archive[:flags] + b"\1" + archive[flags + 1 :]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("games.pgn", TWO.encode("utf-16"), "give --encoding utf-16"),
        ("games.pgn", gzip.compress(TWO.encode()), "If it is compressed or an archive, unpack it"),
        ("games.pgn", b"\n\n" + b"a" * (MAX_LINE + 1) + b"\n", "line 3: a line may have at most 1,048,576"),
        ("games.zip", zipped({"games.cbh": "?"}), "games.zip has no .pgn file in it"),
        ("games.zip", zipped({"a.pgn": TWO, "b.pgn": "<html>"}), "games.zip/b.pgn is not PGN"),
        ("games.zip", encrypted(zipped({"a.pgn": TWO})), "games.zip/a.pgn needs a password"),
        ("games.zip", zipped({"a.pgn": TWO}).replace(b"a.pgn\x8b", b"a.pgn\x8f"), "a.pgn is cut off or damaged"),
    ],
    ids=range(7),
)
def test_text_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_line_at_the_limit_is_read(tmp_path):
    (tmp_path / "long.txt").write_text("a\n" + "b" * MAX_LINE + "\n" + "c" * MAX_LINE)
    assert list(map(len, read_lines(tmp_path / "long.txt"))) == [2, MAX_LINE + 1, MAX_LINE]


def test_standard_input_makes_the_same_rows_as_the_file(cm6, games, tmp_path):
    cm6("prepare", "chess", "--source0", games / "games.pgn", "--out", tmp_path / "file")
    command = [sys.executable, "-m", "cm6", "prepare", "chess", "--source0", "-", "--out", tmp_path / "pipe"]
    subprocess.run(command, input=(games / "games.pgn").read_bytes(), check=True, capture_output=True)
    for name in ("x.npy", "origin.npy", "schedule.bin"):
        assert (tmp_path / "pipe" / name).read_bytes() == (tmp_path / "file" / name).read_bytes()
    assert "only once" in cm6("prepare", "chess", "--source0", "-", "--source1", "-", "--dry-run", status=2)
