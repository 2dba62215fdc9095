"""Find and read MNIST digits however they were uploaded: IDX files, `mnist.npz`, or pictures."""

import hashlib
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image

from lightning_byoc.recipes.files import Split, open_unpacked, split_of, visible_files

SIDE = 28
Pixels = NDArray[np.uint8]

_IDX_MAGIC = b"\0\0\x08\x03"
_IDX_NAME = re.compile(r"images[-._]idx3(?!.*\.(md5|sha\w*|txt|json|zip|tar)\b)", re.IGNORECASE)
_PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg"}
_NPZ_KEYS: dict[Split, str] = {"train": "x_train", "validation": "x_val", "test": "x_test"}
_DIGITS_PER_PIECE = 4096


class DigitFiles:
    """The digit files under one folder, by split. Labels are never read: an autoencoder needs none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_split: dict[Split, list[Path]] = {}
        files = list(visible_files(folder))
        # A picture beside array files is a preview, not data.
        files = _array_files(files) or [file for file in files if file.suffix.lower() in _PICTURE_SUFFIXES]
        self._splits = {
            file: _npz_splits(file) if file.suffix.lower() == ".npz" else [split_of(file.relative_to(folder))]
            for file in files
        }
        for file, splits in self._splits.items():
            for split in splits:
                self.by_split.setdefault(split, []).append(file)

    def read(self, split: Split, shared: bool = False) -> Pixels:
        """Processes that read them `shared` map one temporary file, and so hold one copy between them."""
        files = self.by_split.get(split, [])
        pieces = (piece for file in files for piece in _pieces(file, split))
        if shared:
            versions = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            return _mapped(hashlib.sha256(repr((split, versions)).encode()).hexdigest()[:16], pieces)
        # A bytearray grows in place, where joining the pieces would hold everything twice.
        pixels = bytearray()
        for piece in pieces:
            pixels.extend(piece.reshape(-1).data)
        return np.frombuffer(pixels, np.uint8).reshape(-1, SIDE, SIDE)

    def each(self) -> Iterator[tuple[str, int, Pixels]]:
        """Every digit of every split, with its file and its position there, a few in memory at a time."""
        for file, splits in self._splits.items():
            source = file.relative_to(self.folder).as_posix()
            digits = (digit for split in splits for piece in _pieces(file, split) for digit in piece)
            yield from ((source, index, digit) for index, digit in enumerate(digits))


def _mapped(key: str, pieces: Iterator[Pixels]) -> Pixels:
    file = Path(tempfile.gettempdir(), f"digits-{key}")
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            with file.with_suffix(".partial").open("wb") as stream:
                stream.writelines(piece.tobytes() for piece in pieces)
            file.with_suffix(".partial").replace(file)
    pixels = np.memmap(file, np.uint8, "c") if file.stat().st_size else np.empty(0, np.uint8)
    return pixels.reshape(-1, SIDE, SIDE)


def _array_files(files: list[Path]) -> list[Path]:
    """Without twins: torchvision keeps X beside X.gz, and Kaggle's copy adds X/X."""
    found: dict[tuple[Path, str], Path] = {}
    for file in files:
        if file.suffix.lower() == ".npz" or _is_idx(file):
            name = _plain_name(file)
            found.setdefault((file.parents[_plain_name(file.parent) == name], name), file)
    return list(found.values())


def _plain_name(path: Path) -> str:
    return re.sub(r"[._]", "-", path.name.lower().removesuffix(".gz"))


def _is_idx(file: Path) -> bool:
    if file.suffix.lower() in _PICTURE_SUFFIXES:
        return False
    if _IDX_NAME.search(file.name):
        return True
    try:
        with open_unpacked(file) as stream:
            return bool(stream.read(4) == _IDX_MAGIC)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{file} cannot be read: {error}") from error


def _pieces(file: Path, split: Split) -> Iterator[Pixels]:
    try:
        if file.suffix.lower() in _PICTURE_SUFFIXES:
            yield read_picture(file)
        elif file.suffix.lower() == ".npz":
            yield from _read_npz(file, split)
        else:
            yield from _read_idx(file)
    except Exception as error:  # a damaged header can raise nearly anything
        raise ValueError(f"{file} cannot be read: {error}") from error


def _read_idx(file: Path) -> Iterator[Pixels]:
    with open_unpacked(file) as stream:
        header = stream.read(16)
        if len(header) < 16 or header[:4] != _IDX_MAGIC:
            raise ValueError("it does not start with the header of an IDX image file.")
        count, height, width = struct.unpack(">III", header[4:])
        _check_size(height, width)
        for start in range(0, count, _DIGITS_PER_PIECE):
            size = min(count - start, _DIGITS_PER_PIECE) * SIDE * SIDE
            if len(piece := stream.read(size)) < size:
                raise ValueError(f"it is cut short, or its header lies: it does not hold {count} digits.")
            yield np.frombuffer(piece, np.uint8).reshape(-1, SIDE, SIDE)
        if stream.read(1):
            raise ValueError(f"its header lies: it holds more than {count} digits.")


def _npz_splits(file: Path) -> list[Split]:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file} cannot be read: {error}") from error
    if splits := [split for split, key in _NPZ_KEYS.items() if key in map(str.lower, names)]:
        return splits
    raise ValueError(f"{file} has no x_train or x_test array. It holds: {', '.join(names)}.")


def _read_npz(file: Path, split: Split) -> Iterator[Pixels]:
    """In pieces, which `np.load` cannot do."""
    key = _NPZ_KEYS[split]
    with zipfile.ZipFile(file) as archive:
        stream = archive.open(next(it for it in archive.namelist() if it.lower().removesuffix(".npy") == key))
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
        as_fractions(np.empty((0, *shape[1:]), dtype), key)
        step = max(1, shape[0]) if by_columns else _DIGITS_PER_PIECE
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            piece = np.frombuffer(stream.read(count * SIDE * SIDE * dtype.itemsize), dtype)
            piece = piece.reshape((count, *shape[1:]), order="F" if by_columns else "C")
            yield np.rint(as_fractions(piece, key) * 255).astype(np.uint8, order="C")


def as_fractions(values: NDArray[Any], name: str) -> NDArray[np.float32]:
    """Square digits with pixels from 0 to 1. Each is scaled alone, so its neighbours cannot change it."""
    if values.shape[1:] not in {(SIDE, SIDE), (SIDE * SIDE,), (SIDE, SIDE, 1), (1, SIDE, SIDE)}:
        raise ValueError(f"{name} holds items of shape {values.shape[1:]}, but digits are {SIDE}x{SIDE}.")
    if values.dtype.kind not in "biuf" or not 0 <= values.min(initial=0) <= values.max(initial=0) <= 255:
        raise ValueError(f"{name} must hold pixel values from 0 to 255, or from 0.0 to 1.0.")
    digits = values.reshape(-1, SIDE, SIDE).astype(np.float32)
    return np.where(digits.max((1, 2), keepdims=True) > 1, digits / 255, digits)


def read_picture(file: Path | IO[bytes]) -> Pixels:
    with Image.open(file, formats=["PNG", "JPEG"]) as picture:
        _check_size(picture.height, picture.width)
        if picture.has_transparency_data:
            return _as_it_looks(picture)[None]
        # Pillow would clip 16-bit grey instead of scaling it.
        grey = np.array(picture) >> 8 if picture.mode.startswith("I") else np.array(picture.convert("L"))
    return grey.astype(np.uint8)[None]


def _as_it_looks(picture: Image.Image) -> Pixels:
    """On the background that lets its strokes show: black behind light ones, and white behind dark ones."""
    grey, opacity = np.moveaxis(np.array(picture.convert("RGBA").convert("LA"), np.float32), -1, 0)
    if picture.mode.startswith("I"):
        values = np.array(picture)
        grey, opacity = values >> 8, 255.0 * (values != picture.info["transparency"])
    background = 0 if (grey * opacity).sum() >= 127.5 * opacity.sum() else 255
    shown: Pixels = np.rint(background + (grey - background) * opacity / 255).astype(np.uint8)
    return shown


def _check_size(height: int, width: int) -> None:
    if (height, width) != (SIDE, SIDE):
        raise ValueError(f"its images are {width}x{height}, but digits are {SIDE}x{SIDE}.")
