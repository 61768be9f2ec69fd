"""Stand-ins on PATH: programs that upload or install do nothing, and file tools work in the mirror."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from shardgate_compat.command.guard.mirror import Use, View

#: A program is skipped if its arguments, each after a space, match.
_SKIPPED = {
    **dict.fromkeys(("aws", "gsutil", "gcloud", "az", "azcopy", "rclone", "s3cmd", "s5cmd"), ""),
    **dict.fromkeys(("scp", "sftp", "ssh", "mail", "sendmail", "wandb"), ""),
    **dict.fromkeys(("hf", "huggingface-cli"), r" (upload\S*|login|repos?|repo-files|tag)( |$)"),
    **dict.fromkeys(("pip", "pip3", "conda", "apt", "apt-get"), r" (install|uninstall|remove|update)( |$)"),
    "uv": r"^ (pip (install|uninstall|sync)|sync|add|remove)( |$)",
    "git": r"^( -[Cc] \S+)* (lfs )?(push|add|commit)( |$)",
    "rsync": r" [^-/ ][^/ ]*:",
    "curl": r" (-[sSfLkvi]*[dFT]|--(data|form|json|upload-file)|(-[sSfLkvi]*X|--request)[ =]?(P|DELETE))",
    "wget": r" --(post-|body-|method)",
}
#: What a file tool does with its last path, and with those before it.
_FILE_TOOLS = {
    **dict.fromkeys(("rm", "rmdir", "mv"), (Use.MOVE, Use.MOVE)),
    **dict.fromkeys(("touch", "chmod", "chown"), (Use.LABEL, Use.LABEL)),
    "mkdir": (Use.CREATE, Use.CREATE),
    "tee": (Use.EDIT, Use.EDIT),
    "cp": (Use.OVERWRITE, Use.READ),
}
#: Options whose value is not a path.
_VALUED = {"mkdir": ("-m", "--mode"), "touch": ("-d", "-t", "--date")}
_FOLDER_SUFFIX = ".stand-ins"


def install(view: View) -> None:
    folder = Path(view.root + _FOLDER_SUFFIX)
    search = os.pathsep.join(each for each in os.get_exec_path() if not each.endswith(_FOLDER_SUFFIX))
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        code = (
            f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); import {__name__} as here; "
            f"here.stand_in(here.{view!r}, *sys.argv[1:])"
        )
        for name in (*_SKIPPED, *_FILE_TOOLS):
            real = shutil.which(name, path=search) or ""
            if real or _SKIPPED.get(name) == "" or name in ("hf", "huggingface-cli", "pip"):
                command = shlex.join([sys.executable, "-ISB", "-c", code, name, real])
                (draft / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
                (draft / name).chmod(0o755)
        try:
            draft.rename(folder)
        except OSError:  # Another rank was faster.
            shutil.rmtree(draft)
    os.environ["PATH"] = f"{folder}{os.pathsep}{search}"


def stand_in(view: View, name: str, real: str, *arguments: str) -> None:
    if name in _FILE_TOOLS:
        arguments = _in_mirror(view, name, arguments)
    elif re.search(_SKIPPED[name], "".join(f" {argument}" for argument in arguments)):
        print(f"shardgate: skipped {name}, because a check uploads and installs nothing.", file=sys.stderr)
        return
    if not real:
        sys.exit(f"{name}: command not found")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execv(real, [real, *arguments])


def _in_mirror(view: View, name: str, arguments: tuple[str, ...]) -> tuple[str, ...]:
    paths = [
        index
        for index, (before, argument) in enumerate(zip(("", *arguments), arguments, strict=False))
        if argument and not argument.startswith("-") and before not in _VALUED.get(name, ())
    ]
    if name in ("chmod", "chown") and not any(re.fullmatch("-[rwx]+|--reference.*", a) for a in arguments):
        del paths[:1]  # The mode or the owner.
    located = list(arguments)
    for index in paths:
        use = _FILE_TOOLS[name][index != paths[-1]]
        ending = re.search(r"(/\.?)?$", arguments[index])  # `cp -r a/. b` differs from `cp -r a b`.
        located[index] = view.locate(arguments[index], use) + (ending[0] if ending else "")
    if name == "cp" and paths and Path(located[paths[-1]]).is_dir():
        for index in paths[:-1]:
            folder, slash, last = arguments[index].rstrip("/").rpartition("/")
            source = Path(located[index])
            # cp would write through the placeholders that it finds in the target.
            for path in (source, *source.rglob("*")):
                view.locate(f"{located[paths[-1]]}/{last}/{path.relative_to(source)}", Use.OVERWRITE)
            if source.name != last:  # A link keeps its own name in the target.
                located[index] = f"{view.locate(folder + slash, Use.READ)}/{last}"
    return tuple(located)
