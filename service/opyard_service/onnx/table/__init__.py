"""An adaptation for each ONNX op type, one file a family. Importing one adds it to `IMPORTS`.

A type that is not here is replaced, as a model loads, by the standard's function body for it.
Stored models name these types and their attributes, so an entry may grow but not change.
"""

from opyard_service.onnx.table import (
    control,
    convolution,
    creation,
    elementwise,
    features,
    indexing,
    layers,
    linear_models,
    ngrams,
    norms,
    padding,
    pools,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    scatters,
    selections,
    sequences,
    shapes,
    spectra,
    trees,
)
from opyard_service.onnx.table.common import IMPORTS

__all__ = [
    "IMPORTS",
    "control",
    "convolution",
    "creation",
    "elementwise",
    "features",
    "indexing",
    "layers",
    "linear_models",
    "ngrams",
    "norms",
    "padding",
    "pools",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
    "scatters",
    "selections",
    "sequences",
    "shapes",
    "spectra",
    "trees",
]
