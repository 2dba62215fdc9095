"""MNIST as people upload it."""

import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import MNIST

from lightning_byoc.recipes.autoencoder import MnistData
from lightning_byoc.recipes.digit_files import DigitFiles
from support import SAMPLE

DIGITS = DigitFiles(SAMPLE).read("train")[:30]
TRAIN, TEST = DIGITS[:20], DIGITS[20:]


def idx(digits, count=None):
    return struct.pack(">IIII", 0x803, len(digits) if count is None else count, 28, 28) + digits.tobytes()


def labels(count):
    return struct.pack(">II", 0x801, count) + bytes(count)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {
            "MNIST/raw/train-images-idx3-ubyte": idx(TRAIN),
            "MNIST/raw/train-images-idx3-ubyte.gz": gzip.compress(idx(TRAIN)),
            "MNIST/raw/train-labels-idx1-ubyte": labels(20),
            "MNIST/raw/t10k-images-idx3-ubyte": idx(TEST),
        },
        {"a/b/TRAIN-IMAGES.IDX3-UBYTE": idx(TRAIN), "t10k-images.idx3-ubyte.gz": idx(TEST), "._junk": b"x"},
        {
            "train-images-idx3-ubyte-0.gz": gzip.compress(idx(TRAIN[:7])),
            "train-images-idx3-ubyte-1": idx(TRAIN[7:]),
            "test/part-0": idx(TEST),
            "README.txt": b"digits",
        },
    ],
    ids=["torchvision", "dotted-and-unpacked-by-a-browser", "shards"],
)
def test_idx_layouts(tmp_path, files):
    found = DigitFiles(write(tmp_path, files))
    np.testing.assert_equal((found.read("train"), found.read("test")), (TRAIN, TEST))


@pytest.mark.parametrize(
    "change", [np.asarray, np.asfortranarray, lambda digits: digits.reshape(-1, 784) / 255]
)
def test_keras_arrays(tmp_path, change):
    np.savez(tmp_path / "mnist.npz", x_train=change(TRAIN), y_train=np.zeros(20), x_test=change(TEST))
    found = DigitFiles(tmp_path)
    np.testing.assert_equal((found.read("train"), found.read("test")), (TRAIN, TEST))


@pytest.mark.parametrize(("suffix", "mode", "tolerance"), [("png", "L", 0), ("JPG", "RGB", 6)])
def test_picture_folders(tmp_path, suffix, mode, tolerance):
    for number, digit in enumerate(DIGITS):
        file = tmp_path / ("training" if number < 20 else "testing") / "7" / f"{number:02}.{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(digit).convert(mode).save(file, quality=100)
    for split, expected in (("train", TRAIN), ("test", TEST)):
        np.testing.assert_allclose(DigitFiles(tmp_path).read(split).astype(int), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (idx(TRAIN)[:-1], "cut short"),
        (gzip.compress(idx(TRAIN))[:-30], "ended before"),
        (gzip.compress(idx(TRAIN, count=2**32 - 1)), "header lies"),
        (idx(TRAIN, count=19), "holds more than 19"),
        (b"<html>Not found</html>", "header of an IDX image file"),
        (b"", "header of an IDX image file"),
        (struct.pack(">IIII", 0x803, 1, 32, 32) + bytes(1024), "32x32"),
    ],
    ids=range(7),
)
def test_a_bad_idx_file_is_named(tmp_path, content, words):
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte cannot be read: .*{words}"):
        DigitFiles(write(tmp_path, {"train-images-idx3-ubyte": content})).read("train")


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "mnist.npz", x_train=np.full((1, 28, 28), {}, dtype=object))
    with pytest.raises(ValueError, match="must hold pixel values"):
        DigitFiles(tmp_path).read("train")


def test_validation_is_a_channel_or_a_seeded_twentieth(tmp_path):
    def split(**arguments):
        data = MnistData(SAMPLE, **arguments)
        data.setup("fit")
        return set(data.train.rows), set(data.validation.rows)

    train, held = split()
    assert (len(train), len(held), train & held) == (2280, 120, set())
    assert split()[1] == held != split(seed=1)[1]
    train, held = split(validation_dir=write(tmp_path, {"t10k-images-idx3-ubyte": idx(TEST)}))
    assert (len(train), len(held)) == (2400, 10)


def test_processes_that_share_digits_map_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, second = (DigitFiles(SAMPLE).read("train", shared=True) for _ in range(2))
    assert first.filename == second.filename and first.filename.parent == tmp_path
    np.testing.assert_equal(first, DigitFiles(SAMPLE).read("train"))


def test_download_goes_through_torchvision(tmp_path, monkeypatch):
    files = {
        f"{name}-{kind}-ubyte.gz": gzip.compress(content)
        for name, digits in (("train", TRAIN), ("t10k", TEST))
        for kind, content in (("images-idx3", idx(digits)), ("labels-idx1", labels(len(digits))))
    }
    handler = partial(SimpleHTTPRequestHandler, directory=write(tmp_path / "mirror", files))
    with HTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{mirror.server_port}/"])
        monkeypatch.setattr(
            MNIST, "resources", [(name, hashlib.md5(it).hexdigest()) for name, it in files.items()]
        )
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        data = MnistData(download=True)
        data.prepare_data()
        mirror.shutdown()
    data.setup("fit")
    assert (len(data.train), len(data.validation), len(data.test)) == (19, 1, 10)


def test_the_sample_is_under_500_kb():
    assert sum(file.stat().st_size for file in SAMPLE.iterdir()) < 500_000
