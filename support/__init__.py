"""Plumbing that the scripts share. They import it first, for two things that must precede torch."""

import os
import signal
import sys
from pathlib import Path

# By default an idle torch thread spins for milliseconds. If another program holds a core, the
# spinning thread starves the working one, and a run takes many times as long. So spin briefly.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # GNU OpenMP: Linux
os.environ.setdefault("KMP_BLOCKTIME", "1")  # LLVM and Intel OpenMP: macOS, Windows

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ("train", "sample", "evaluate", "datasets")
MODULES = [f"experiments.{name}" for name in ("tables", "figures", "benchmark", "user_study")]


def exit_on_interrupt(*_: object) -> None:
    os.write(2, b"\ninterrupted\n")
    os._exit(130)


# Ctrl-C while torch is imported would print a long traceback. run_command restores the handler.
_main = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
if _main in [ROOT / f"{name.replace('.', '/')}.py" for name in (*SCRIPTS, *MODULES)]:
    signal.signal(signal.SIGINT, exit_on_interrupt)
