"""Functions for every bash script of the job, so that it stays in the view and its Pythons stay hooked."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

from shardgate_compat.command.guard.mirror import View

#: Programs that are Python, or that scripts start it with.
_STARTERS = (
    *("python", "python3", f"python3.{sys.version_info.minor}", "torchrun", "accelerate", "deepspeed", "trl"),
    *("srun", "mpirun", "mpiexec", "uv", "env", "nohup", "timeout"),
)
#: From a real folder, other programs could neither write by a relative path nor see what the job wrote.
_ENTER = """{name}() {{
    if [[ ${{@: -1}} == /* && ${{@: -1}} != {scratch}/* && $# != 0 ]]; then
        builtin {name} "${{@:1:$#-1}}" {root}"${{@: -1}}" 2>/dev/null && return
    fi
    builtin {name} "$@"
}}
"""
#: ``PYTHONPATH=. python train.py`` would otherwise run the whole job, unwatched.
_START = '{name}() {{ PYTHONPATH={site}:${{PYTHONPATH:+$PYTHONPATH:}}{packages} command {name} "$@"; }}\n'


def install(view: View, site: Path) -> None:
    """`site` is the folder of the ``sitecustomize`` that each Python must import."""
    places = {
        "root": view.root,
        "scratch": Path(view.root).parent,
        "site": site,
        "packages": Path(__file__).parents[3],
    }
    quoted = {key: shlex.quote(str(place)) for key, place in places.items()}
    script = ""
    if earlier := os.environ.get("BASH_ENV"):  # Lmod defines `module` there.
        script += f"[ ! -r {shlex.quote(earlier)} ] || . {shlex.quote(earlier)}\n"
    for name in ("cd", "pushd"):
        script += _ENTER.format(name=name, **quoted)
    for name in filter(shutil.which, _STARTERS):
        script += _START.format(name=name, **quoted)
    (site / "bashrc").write_text(script)
    os.environ["BASH_ENV"] = str(site / "bashrc")
