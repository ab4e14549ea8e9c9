"""The built-in ops, one file a family. Importing a family adds it to `BUILTINS`."""

import importlib
import pkgutil

from opyard_service.ops.common import BUILTINS

__all__ = ["BUILTINS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
