"""Every Python process on a null GPU imports this as it starts, through a .pth file that device.py
writes. It installs null_hooks.py's hooks, each just after its module has been imported."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from null_hooks import HOOKS


class AfterImport:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        hooks = HOOKS.pop(name, None)  # removed, so that the search below does not come back here
        if hooks is None:
            return None
        spec = importlib.util.find_spec(name)
        HOOKS[name] = hooks  # a search is not always followed by an import
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_hook(module: ModuleType) -> None:
                load(module)
                for hook in hooks:
                    hook(module)

            spec.loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, AfterImport())
