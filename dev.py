"""Run a session of noxfile.py on a machine that has only Python and a C compiler.

    python dev.py SESSION [ARGUMENT ...]

The first run makes .venv and installs nox in it. Every session then installs what it needs into that one environment.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / "bin"


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (this script is what an older Python runs first)
        sys.exit("shardstream needs Python 3.10 or later.")
    if not (PROGRAMS / "nox").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
        if subprocess.call([str(PROGRAMS / "python"), "-m", "pip", "install", "-qq", "--upgrade", "pip", "nox"]):
            sys.exit("pip could not install nox. Mend what it reports above, and run this again.")
    session, *arguments = sys.argv[1:] or ["--help"]
    chosen = ["--list"] if session.startswith("-") else ["--no-venv", "--session", session, "--", *arguments]
    os.chdir(ROOT)
    os.environ.update(VIRTUAL_ENV=str(ENVIRONMENT), PATH=f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}")
    os.execv(PROGRAMS / "python", [str(PROGRAMS / "python"), "-m", "nox", *chosen])


if __name__ == "__main__":
    main()
