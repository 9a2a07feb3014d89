"""Installs the probe when torch is imported, and then runs the sitecustomize module that this one shadows.

Every Python process under `monitord exec` runs this file, so it imports only built-in modules
and uses syntax that Python 3.6 accepts.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

DIRECTORY = os.path.dirname(__file__)
START_NS = int(time.time() * 1e9)


class NotifyingLoader:
    """Delegates to a module's real loader, and calls a function after the module has run."""

    def __init__(self, loader: "Any", callback: "Callable[[ModuleType], None]") -> None:
        self.real_loader = loader
        self.callback = callback

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "real_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.real_loader
        self.real_loader.exec_module(module)
        self.callback(module)


class MonitordImportHooks:
    """A meta path finder that runs a callback after the import of each module in `callbacks`."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[ModuleType], None]] = {"torch": self.install_probe}
        # Another finder may delegate to this one again.
        self.active_names: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self.callbacks or name in self.active_names:
            return None
        self.active_names.add(name)
        try:
            for finder in list(sys.meta_path):
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = NotifyingLoader(spec.loader, self.callbacks[name])
                    return spec  # type: ignore[no-any-return]
            return None
        finally:
            self.active_names.discard(name)

    def install_probe(self, _torch: "ModuleType") -> None:
        self.callbacks.pop("torch", None)
        sys.path.insert(0, DIRECTORY)
        # On a full disk Python can leave a truncated .pyc file, which would break every later import.
        skips_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            from monitord_probe import hooks

            hooks.install(self.callbacks, START_NS)
        except Exception as error:
            if sys.stderr is not None:
                print(f"monitord probe: disabled: {type(error).__name__}: {error}", file=sys.stderr)
        finally:
            sys.path.remove(DIRECTORY)
            sys.dont_write_bytecode = skips_bytecode


def run_shadowed_module() -> None:
    own_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own_module)


# The job's imports must not search the output directory, which may be slow.
sys.path[:] = [entry for entry in sys.path if entry != DIRECTORY]
if os.environ.get("MONITORD_PROBE_DIR") and not any(
    type(finder).__name__ == MonitordImportHooks.__name__ for finder in sys.meta_path
):
    sys.meta_path.insert(0, MonitordImportHooks())
run_shadowed_module()
