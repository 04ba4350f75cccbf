"""The container of a PyTorch file: its checksums, its pickle protocol and its format before 1.6.

With `weights_only`, torch reads only ZIP archives in pickle protocol 2. Other files are repacked
in memory. That imports and calls nothing that the file names, so torch still makes every check.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from typing import IO, Any

import torch

_PROTOCOL_2 = pickle.PROTO + b"\x02"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


def normalize_torch_file(file: IO[bytes]) -> IO[bytes]:
    """Verify `file`, and return it or a repacked copy. Raise any exception if it is corrupt."""
    file.seek(0)
    if file.read(2) != b"PK":
        file.seek(0)
        return _create_archive(_read_legacy_members(io.BytesIO(file.read())))
    with zipfile.ZipFile(file) as archive:
        # torch does not check the CRCs. They are all zero if it was told not to compute them.
        if any(member.CRC for member in archive.infolist()):
            if corrupt_name := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {corrupt_name} does not match")
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            if not archive.read(name).startswith(_PROTOCOL_2):
                members = {member: archive.read(member) for member in archive.namelist()}
                members[name] = _convert_pickle(io.BytesIO(members[name]))
                return _create_archive(members)
    file.seek(0)
    return file


def _create_archive(members: dict[str, bytes]) -> IO[bytes]:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    file.seek(0)
    return file


def _read_legacy_members(file: io.BytesIO) -> dict[str, bytes]:
    """Return the archive members for a file of five pickles, followed by the tensors' storages."""
    if _StorageScanner(file).load() != _LEGACY_MAGIC_NUMBER:
        raise zipfile.BadZipFile("torch.save did not write it")
    for _ in ("protocol version", "system information"):
        _StorageScanner(file).load()
    offset, scanner = file.tell(), _StorageScanner(file)
    scanner.load()
    file.seek(offset)
    members = {"m/data.pkl": _convert_pickle(file, is_legacy=True), "m/version": b"3\n"}
    for key in _StorageScanner(file).load():
        (element_count,) = struct.unpack("<q", file.read(8))
        size = element_count * scanner.element_sizes[key]
        members[f"m/data/{key}"] = data = file.read(size)
        if len(data) != size:
            raise zipfile.BadZipFile("it is truncated")
    return members


class _Placeholder:
    """Stands for every class and function in a pickle, and ignores their arguments and state."""

    def __init__(self, *arguments: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = __init__


class _StorageScanner(pickle.Unpickler):
    """Reads plain values from a pickle, and the element size of each storage that it refers to."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.element_sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Placeholder,), {})

    def persistent_load(self, storage_id: Any) -> None:
        if storage_id[0] == "storage":
            _, storage_type, key, *_ = storage_id
            dtype = torch.serialization.StorageType(storage_type.__name__).dtype
            self.element_sizes[key] = dtype.itemsize


def _convert_pickle(file: io.BytesIO, is_legacy: bool = False) -> bytes:
    """Read one pickle from `file`, and translate its opcodes to protocol 2 without running them."""
    data = file.getvalue()
    chunks: list[bytes | str] = []  # opcodes, or a str for a string that is pushed
    memo: list[bytes | str] = []
    argument: Any
    for opcode, argument, position in pickletools.genops(file):
        match opcode.name:
            case "PROTO" | "FRAME":
                pass
            case "SHORT_BINUNICODE" | "BINUNICODE":
                chunks.append(argument)
            case "MEMOIZE":
                # A string is repeated instead, since STACK_GLOBAL may remove its first occurrence.
                memo.append(chunks[-1])
                if isinstance(chunks[-1], bytes):
                    chunks.append(pickle.LONG_BINPUT + struct.pack("<I", len(memo) - 1))
            case "BINGET" | "LONG_BINGET" if memo and isinstance(memo[argument], str):
                chunks.append(memo[argument])
            case "STACK_GLOBAL":
                chunks[-2:] = [f"c{chunks[-2]!s}\n{chunks[-1]!s}\n".encode()]
            case "SHORT_BINBYTES" | "BINBYTES" | "BYTEARRAY8":
                chunks += [b"c_codecs\nencode\n", argument.decode("latin1"), "latin1"]
                chunks.append(pickle.TUPLE2 + pickle.REDUCE)
            case "EMPTY_SET" | "ADDITEMS":  # no model data is in a set, so a list will do
                chunks.append(pickle.EMPTY_LIST if opcode.name == "EMPTY_SET" else pickle.APPENDS)
            case "BINPERSID" if is_legacy:  # its tuple ended in a None, which an archive's lacks
                del chunks[-3 if chunks[-2] == pickle.TUPLE else -2]
                chunks.append(pickle.BINPERSID)
            case _:
                chunks.append(data[position : file.tell()])
    return _PROTOCOL_2 + b"".join(map(_encode_chunk, chunks))


def _encode_chunk(chunk: bytes | str) -> bytes:
    if isinstance(chunk, bytes):
        return chunk
    data = chunk.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
