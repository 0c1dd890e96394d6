"""The entry point of an installed copy: the wheel installs this file as motioncue/__init__.py.

    motioncue train --model gat     a clone's `python train.py --model gat`
    from motioncue import load      sample.load
    import motioncue.train          the same module object as a clone's `import train`

Our modules import each other by flat names, so importing this package puts its directory first on
sys.path. From then on, and not before, `datasets` and `evaluate` are ours and not Hugging Face's.
"""

import os
import runpy
import signal
import sys
from importlib import import_module, util
from typing import Any

sys.path.insert(0, os.path.dirname(__file__))

import support


class AliasImporter:
    """Resolve `motioncue.NAME` to the flat module NAME. A second copy would have its own MODELS."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name.startswith("motioncue."):
            return util.spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> Any:
        """Use the default module, which exec_module replaces."""

    def exec_module(self, alias: Any) -> None:
        sys.modules[alias.__name__] = import_module(alias.__name__.removeprefix("motioncue."))


sys.meta_path.insert(0, AliasImporter())


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds to load, and `motioncue video` does not need it."""
    if name in support.SCRIPTS:
        return import_module(name)
    if name == "load":
        return import_module("sample").load
    raise AttributeError(f"module 'motioncue' has no attribute {name!r}")


def main() -> None:
    commands = [*support.SCRIPTS, *support.MODULES, "video"]
    name = "".join(sys.argv[1:2])
    if name not in commands:
        print(f"usage: motioncue {{{','.join(commands)}}} ...   (each takes --help)")
        sys.exit(name not in ("-h", "--help"))
    signal.signal(signal.SIGINT, support.exit_on_interrupt)
    os.environ["MOTIONCUE_INSTALLED"] = "1"  # suggested commands then read `motioncue sample`
    sys.argv[:2] = [f"motioncue {name}"]
    runpy.run_module("sources.video" if name == "video" else name, run_name="__main__")
