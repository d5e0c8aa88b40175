"""Writes a bundle's files into a folder, in place of an earlier bundle's and of no others."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from tmajit.runtime.bundles import manifest
from tmajit.runtime.bundles.c_templates import FIRST_WORDS
from tmajit.runtime.bundles.manifest import BundleError

_CODE_FILE = re.compile(r"(\w+)\.\d+\.sm_\w+\.(?:ptx|cubin)", re.ASCII)
_SOURCE_FILE = re.compile(r"(\w+)\.[ch]", re.ASCII)
_CHECKSUM = re.compile(rb'"(\w[\w.]*)": "[0-9a-f]{64}"')  # a file's entry in a manifest


def write(folder: Path, files: dict[str, bytes]) -> None:
    staged: dict[Path, Path] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_files(folder)
        for name in files:
            if name not in earlier and os.path.lexists(folder / name):
                raise BundleError(
                    f"{folder / name} exists, and is not part of a bundle that can be replaced",
                    fix="remove it, or choose another folder",
                )
        for name, data in files.items():
            temporary = folder / f".{name}.{os.urandom(8).hex()}.tmp"
            staged[temporary] = folder / name
            temporary.write_bytes(data)
        for temporary, path in staged.items():
            os.replace(temporary, path)
        for name in earlier - files.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        for temporary in staged:
            with suppress(OSError):
                temporary.unlink()
        raise BundleError(
            f"the bundle {folder} cannot be written: {error.strerror}", fix="choose another folder"
        ) from None


def _earlier_files(folder: Path) -> set[str]:
    try:
        return {manifest.FILE_NAME, *manifest.listed_files(folder)}
    except BundleError:
        return _remains_of_a_bundle(folder)


def _remains_of_a_bundle(folder: Path) -> set[str]:
    """With no manifest to vouch for them, its files are known by their names and by how they begin."""
    present = {path.name: path for path in folder.iterdir() if path.is_file() and not path.is_symlink()}
    text = present[manifest.FILE_NAME].read_bytes() if manifest.FILE_NAME in present else b""
    is_manifest = f'"{manifest.FORMAT}"'.encode() in text
    listed = {name.decode() for name in _CHECKSUM.findall(text)} if is_manifest else set()
    code = {name: found[1] for name in present if (found := _CODE_FILE.fullmatch(name))}
    sources = {
        name: found[1]
        for name, path in present.items()
        if (found := _SOURCE_FILE.fullmatch(name))
        and (name in listed or _is_generated(path) or (found[1] in code.values() and not path.stat().st_size))
    }
    if not (is_manifest or (code and sources)) or (not is_manifest and _is_other_json(text)):
        return set()
    # A generated source with no code beside it is a copy from some other bundle, which its owner may still want.
    names = {stem for name, stem in code.items() if is_manifest or stem in sources.values()}
    ours = {name for name, stem in (code | sources).items() if stem in names or name in listed}
    return {manifest.FILE_NAME, *ours}


def _is_generated(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(FIRST_WORDS)) == FIRST_WORDS.encode()


def _is_other_json(text: bytes) -> bool:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return bool(document) and not (isinstance(document, dict) and document.keys() >= {"sha256", "content"})
