"""`opyard export` and `opyard import`.

An export is a zip file: `registry.json`, and each array's bytes as `arrays/<digest>`.
"""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from opyard._cli.options import Token, Url
from opyard._client.client import connect
from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.errors import Error, InvalidValue
from opyard._core.wire.tensors import decode_spec

FORMAT = 1

_MANIFEST = "registry.json"
_OTHER_FORMATS = (".csv", ".db", ".gz", ".json", ".npy", ".npz", ".sql", ".tar", ".tgz", ".yaml")
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_DAMAGE = (*_BAD_ZIP, ValueError, KeyError, TypeError, AttributeError)

File = Annotated[Path, typer.Argument(help="Such as registry.zip.")]


def export(file: File, url: Url = None, token: Token = None) -> None:
    """Write every published op, kernel and named array to a file. Tokens are left out."""
    if file.suffix.lower() in _OTHER_FORMATS:
        raise InvalidValue(f"An export is a zip file, and not a {file.suffix} file. Name it .zip.")
    draft = file.with_name(f"{file.name}.part")
    try:
        with connect(url, token) as yard, zipfile.ZipFile(draft, "w") as archive:
            manifest = yard._caller.request("GET /v1/registry", {})
            archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, **manifest}, indent=1))
            for digest in manifest["arrays"]:
                array = yard._caller.request(f"GET /v1/registry/{digest}", {})["data"]
                with archive.open(f"arrays/{digest}", "w", force_zip64=True) as member:
                    member.write(bytes_of(array).data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    print(f"{file}: {len(manifest['records'])} records, {len(manifest['arrays'])} arrays")


def import_(file: File, url: Url = None, token: Token = None) -> None:
    """Add an export to a server's registry, all or none, with its version numbers."""
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise InvalidValue(
                    f"{file} has the format {manifest['format']}, from a newer opyard."
                )
            records, reserved = manifest["records"], manifest.get("reserved", [])
            arrays = [_array(archive, *each) for each in manifest["arrays"].items()]
    except Error:
        raise
    except _DAMAGE as error:
        raise InvalidValue(f"{file} is not a whole export of opyard: {error}") from None
    with connect(url, token) as yard:
        upload = {"records": records, "arrays": arrays, "reserved": reserved}
        reply = yard._caller.request("POST /v1/registry", upload)
    print(f"Added {reply['added']} of {len(records)} records.")


def _array(archive: zipfile.ZipFile, digest: str, described: dict[str, Any]) -> NDArray:
    spec = decode_spec(described)
    return np.frombuffer(archive.read(f"arrays/{digest}"), spec.dtype).reshape(spec.shape)
