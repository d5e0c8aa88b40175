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
from tmajit.ir.host_program import HostProgram
from tmajit.ir.program import Program
from tmajit.language.core.argument_classes import ArgumentClass, Field, ScalarClass, TensorClass
from tmajit.language.core.class_steps import one_launch
from tmajit.runtime.cache import program_json
from tmajit.runtime.cache.jobs import digest_of

FILE_NAME = "manifest.json"
FORMAT = "tmajit-bundle"
VERSION = 2  # version 1 has one program in each build, and no host program
_PLAIN_FILE_NAME = re.compile(r"\w[\w.]*", re.ASCII)


class BundleError(Error):
    """A bundle is missing, damaged or too new, or cannot be written."""


@dataclass(frozen=True)
class Build:
    """What one trace was compiled to, and the arguments that it was compiled for."""

    target: str
    host: HostProgram
    programs: tuple[Program, ...]
    classes: tuple[ArgumentClass, ...]
    statics: tuple[tuple[Field, int], ...]
    written: tuple[int, ...]
    constants: dict[str, str]  # for the reader's information
    cubins: dict[int, bytes]  # by launch


@dataclass(frozen=True)
class Manifest:
    name: str  # a C identifier
    parameters: tuple[str, ...]
    builds: tuple[Build, ...]  # the first that accepts a call serves it


def to_files(manifest: Manifest, sources: dict[str, bytes]) -> dict[str, bytes]:
    """Every file of the bundle, with the manifest last."""
    files, builds = dict(sources), []
    for number, build in enumerate(manifest.builds):
        launches = []
        for index, program in enumerate(build.programs):
            stem = f"{manifest.name}.{number}{f'.{index}' * (len(build.programs) > 1)}.{build.target}"
            files[f"{stem}.ptx"] = program.ptx.encode()
            if index in build.cubins:
                files[f"{stem}.cubin"] = build.cubins[index]
            launches.append(
                {
                    "ptx": f"{stem}.ptx",
                    "cubin": f"{stem}.cubin" if index in build.cubins else None,
                    "program": program_json.to_json(dataclasses.replace(program, ptx="")),
                }
            )
        builds.append(
            {
                "target": build.target,
                "host": program_json.to_json(build.host),
                "launches": launches,
                "classes": [_class_to_json(each) for each in build.classes],
                "statics": build.statics,
                "written": build.written,
                "constants": build.constants,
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
        if document["version"] not in range(1, VERSION + 1) or digest_of(document["content"]) != document["sha256"]:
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

    def build_of(data: dict[str, Any]) -> Build:
        launches, classes = data.get("launches", [data]), tuple(map(_class_from_json, data["classes"]))
        programs = [
            program_json.from_json(each["program"] | {"ptx": verified(each["ptx"]).decode()}) for each in launches
        ]
        host = program_json.host_from_json(data["host"]) if "host" in data else one_launch(parameters, classes)
        if len(host.launches) != len(programs) or host.arity != len(classes):
            raise ValueError("the host program is of another build")
        return Build(
            str(data["target"]) if "target" in data else programs[0].target,
            host,
            tuple(programs),
            classes,
            tuple((Field(*field), int(value)) for field, value in data["statics"]),
            tuple(map(int, data["written"])),
            dict(data["constants"]),
            {index: verified(each["cubin"]) for index, each in enumerate(launches) if each["cubin"] is not None},
        )

    try:
        parameters = tuple(content["parameters"])
        builds = tuple(map(build_of, content["builds"]))
        if {len(build.classes) for build in builds} != {len(parameters)}:
            raise ValueError("each build has one class per parameter")
        if not any(build.target in TARGETS for build in builds):
            raise BundleError(f"the bundle {folder} is for targets that this tmajit lacks", fix="upgrade tmajit")
        return Manifest(str(content["name"]), parameters, builds)
    except program_json.MALFORMED:
        raise _damaged(folder, f"{FILE_NAME} is malformed") from None
