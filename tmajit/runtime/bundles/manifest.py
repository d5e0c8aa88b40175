"""A bundle's `manifest.json`, and the files that it vouches for."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tmajit.ir import dtypes as dt
from tmajit.ir.errors import Error
from tmajit.ir.hardware.targets import TARGETS
from tmajit.ir.program import Program
from tmajit.language.core.argument_classes import ArgumentClass, Field, ScalarClass, TensorClass
from tmajit.runtime.cache import program_json
from tmajit.runtime.cache.jobs import digest_of

FILE_NAME = "manifest.json"
FORMAT = "tmajit-bundle"
VERSION = 1
_PLAIN_FILE_NAME = re.compile(r"\w[\w.]*", re.ASCII)


class BundleError(Error):
    """A bundle is missing, damaged or too new, or cannot be written."""


@dataclass(frozen=True)
class Build:
    """A program, and the arguments that it was compiled for."""

    program: Program
    classes: tuple[ArgumentClass, ...]
    statics: tuple[tuple[Field, int], ...]
    written: tuple[int, ...]
    constants: dict[str, str]  # for the reader's information
    cubin: bytes | None


@dataclass(frozen=True)
class Manifest:
    name: str  # a C identifier
    parameters: tuple[str, ...]
    builds: tuple[Build, ...]  # the first that accepts a call serves it


def to_files(manifest: Manifest, sources: dict[str, bytes]) -> dict[str, bytes]:
    """Every file of the bundle, with the manifest last."""
    files, builds = dict(sources), []
    for number, build in enumerate(manifest.builds):
        stem = f"{manifest.name}.{number}.{build.program.target}"
        files[f"{stem}.ptx"] = build.program.ptx.encode()
        if build.cubin is not None:
            files[f"{stem}.cubin"] = build.cubin
        builds.append(
            {
                "ptx": f"{stem}.ptx",
                "cubin": None if build.cubin is None else f"{stem}.cubin",
                "classes": [_class_to_json(each) for each in build.classes],
                "statics": build.statics,
                "written": build.written,
                "constants": build.constants,
                "program": program_json.to_json(dataclasses.replace(build.program, ptx="")),
            }
        )
    content = {
        "name": manifest.name,
        "parameters": manifest.parameters,
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "builds": builds,
    }
    document = {"format": FORMAT, "version": VERSION, "sha256": digest_of(content), "content": content}
    return files | {FILE_NAME: json.dumps(document).encode() + b"\n"}


def _class_to_json(each: ArgumentClass) -> dict[str, Any] | None:
    if isinstance(each, TensorClass):
        return each._asdict() | {"dtype": each.dtype.name}
    return None if each is None else each._asdict()


def _class_from_json(data: dict[str, Any] | None) -> ArgumentClass:
    if data is not None and "dtype" in data:
        return TensorClass(**data)._replace(dtype=dt.dtype_named(data["dtype"]))
    return None if data is None else ScalarClass(**data)


def _damaged(folder: Path, problem: str) -> BundleError:
    return BundleError(f"the bundle {folder} is damaged: {problem}", fix="copy it afresh, or run `tmajit build` again")


def _read_content(folder: Path) -> Any:
    try:
        text = (folder / FILE_NAME).read_bytes()
    except OSError as error:
        raise BundleError(
            f"{folder} is not a bundle: {FILE_NAME} cannot be read ({error.strerror})",
            fix="name the folder that `tmajit build` wrote",
        ) from None
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise ValueError(document["format"])
        if document["version"] > VERSION:
            raise BundleError(
                f"the bundle {folder} has format version {document['version']}, newer than the {VERSION} that this "
                "tmajit reads",
                fix="upgrade tmajit, or build the bundle again with this one",
            )
        if document["version"] != VERSION or digest_of(document["content"]) != document["sha256"]:
            raise _damaged(folder, f"{FILE_NAME} does not match its checksum")
        return document["content"]
    except program_json.MALFORMED:
        raise _damaged(folder, f"{FILE_NAME} is not a bundle's manifest") from None


def listed_files(folder: Path) -> list[str]:
    try:
        return [name for name in _read_content(folder)["files"] if _PLAIN_FILE_NAME.fullmatch(name)]
    except program_json.MALFORMED:
        raise _damaged(folder, f"{FILE_NAME} is malformed") from None


def read(folder: Path) -> Manifest:
    content = _read_content(folder)

    def verified(name: str) -> bytes:
        if not _PLAIN_FILE_NAME.fullmatch(name):
            raise _damaged(folder, f"{name!r} is not a file of its own")
        try:
            data = (folder / name).read_bytes()
        except OSError as error:
            raise _damaged(folder, f"{name} cannot be read ({error.strerror})") from None
        if hashlib.sha256(data).hexdigest() != content["files"][name]:
            raise _damaged(folder, f"{name} does not match its checksum")
        return data

    try:
        builds = tuple(
            Build(
                program_json.from_json(build["program"] | {"ptx": verified(build["ptx"]).decode()}),
                tuple(map(_class_from_json, build["classes"])),
                tuple((Field(*field), int(value)) for field, value in build["statics"]),
                tuple(map(int, build["written"])),
                dict(build["constants"]),
                None if build["cubin"] is None else verified(build["cubin"]),
            )
            for build in content["builds"]
        )
        parameters = tuple(content["parameters"])
        if {len(build.classes) for build in builds} != {len(parameters)}:
            raise ValueError("each build has one class per parameter")
        if not any(build.program.target in TARGETS for build in builds):
            raise BundleError(f"the bundle {folder} is for targets that this tmajit lacks", fix="upgrade tmajit")
        return Manifest(str(content["name"]), parameters, builds)
    except program_json.MALFORMED:
        raise _damaged(folder, f"{FILE_NAME} is malformed") from None
