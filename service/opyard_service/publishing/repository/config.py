"""What a model's config.pbtxt asks for."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from opyard._core.errors import Error, InvalidValue, Rejected, within
from opyard_service.publishing.repository.pbtxt import parse_pbtxt

T = TypeVar("T")

CONFIG_FILE = "config.pbtxt"

_ONNX = ("", "onnxruntime", "onnxruntime_onnx")
_NOT_OFFERED = {
    "sequence_batching": "no state is kept between calls",
    "ensemble_scheduling": "a model cannot call others",
    "batch_input": "the server makes no inputs",
    "batch_output": "the server scatters no outputs",
}
"""Without these settings a model would give other results, so they cannot just be ignored."""


def _only(values: list[Any]) -> Any:
    if len(values) != 1:
        raise ValueError(f"it takes one value, not {len(values)}")
    return values[0]


One = Annotated[T, BeforeValidator(_only)]
Dims = list[Annotated[int, Field(ge=-1)]]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    def ignored(self) -> Iterator[str]:
        """The names of the settings that have no effect here."""
        yield from self.model_extra or ()
        for name in type(self).model_fields:
            value = getattr(self, name)
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, _Settings):
                    yield from (f"{name}.{inner}" for inner in each.ignored())


class _Reshape(_Settings):
    shape: Dims = []


class TensorSettings(_Settings):
    name: One[str]
    data_type: One[str | None] = None
    dims: Dims = []
    reshape: One[_Reshape | None] = None
    format: One[Annotated[str, Field(pattern="^FORMAT_(NONE|NHWC|NCHW)$")]] = "FORMAT_NONE"
    label_filename: One[str] = ""


class _Latest(_Settings):
    num_versions: One[Annotated[int, Field(ge=1)]] = 1


class _Specific(_Settings):
    versions: list[int] = []


class _VersionPolicy(_Settings):
    latest: One[_Latest | None] = None
    specific: One[_Specific | None] = None
    all: One[_Settings | None] = None

    @property
    def is_given(self) -> bool:
        return bool(self.latest or self.specific or self.all)

    def served(self, found: Collection[int]) -> list[int]:
        if self.specific:
            if missing := set(self.specific.versions) - set(found):
                raise InvalidValue(f"Its version_policy names {min(missing)}, which has no folder.")
            return sorted(set(self.specific.versions))
        return sorted(found)[-self.latest.num_versions if self.latest else 0 :]


class ModelSettings(_Settings):
    name: One[str] = ""
    platform: One[str] = ""
    backend: One[str] = ""
    max_batch_size: One[Annotated[int, Field(ge=0, lt=2**31)] | None] = None
    input: list[TensorSettings] = []
    output: list[TensorSettings] = []
    version_policy: One[_VersionPolicy] = Field(default_factory=_VersionPolicy)
    default_model_filename: One[str] = "model.onnx"


def read_settings(folder: Path) -> ModelSettings:
    """Of the model in `folder`, which need not have a config."""
    if not (path := folder / CONFIG_FILE).exists():
        return ModelSettings()
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        settings = ModelSettings.model_validate(parse_pbtxt(text))
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(part for part in first["loc"] if isinstance(part, str))
        raise InvalidValue(f"{CONFIG_FILE}: {setting}: {first['msg']}.") from None
    except Error as error:
        raise within(CONFIG_FILE, error) from None
    for kind in (settings.platform, settings.backend):
        if kind not in _ONNX:
            raise Rejected(f"It is for {kind!r}, and only ONNX models are served.")
    for name in _NOT_OFFERED.keys() & set(settings.ignored()):
        raise Rejected(f"It needs {name}, and {_NOT_OFFERED[name]}.")
    if settings.name not in ("", folder.name):
        raise InvalidValue(f"{CONFIG_FILE} has the name {settings.name!r}, unlike its folder.")
    return settings
