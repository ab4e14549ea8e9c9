"""Attach the simulated GPU to each CUDA binding as it is imported, and do nothing until then."""

import sys

ATTACH_AFTER = {
    "cupy_backends.cuda.api.runtime": "attach_runtime",
    "cupy_backends.cuda.libs.nvrtc": "attach_nvrtc",
    "cupy.cuda.thrust": "attach_thrust",
    "nvmath.bindings.cublas": "attach_libraries",
}


class Finder:
    """Finds the bindings as Python would, and adds a step to their loading."""

    @staticmethod
    def find_spec(name: str, path: list[str] | None = None, target: object = None) -> object:
        if name not in ATTACH_AFTER:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_attach(module: object) -> None:
            from simulated_gpu import attach

            execute(module)
            getattr(attach, ATTACH_AFTER[name])(module)

        spec.loader.exec_module = execute_and_attach
        return spec


sys.meta_path.insert(0, Finder)
