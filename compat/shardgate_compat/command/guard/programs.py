"""Stand-ins on PATH, so that a script gets past programs that the kernel would make fail.

Those that upload, install or control a cluster do nothing. File tools get their paths in the view.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from shardgate_compat.command.guard.mirror import Use, View

_ALWAYS_SKIPPED = (
    *("aws", "gsutil", "gcloud", "az", "azcopy", "rclone", "s3cmd", "s5cmd", "wandb"),
    *("scp", "sftp", "ssh", "mail", "sendmail", "scancel", "qsub", "bsub", "kubectl", "docker", "runpodctl"),
    *("sudo", "shutdown", "poweroff", "reboot", "module"),
)
#: A program is skipped if its arguments, each after a space, match.
_SKIPPED = {
    **dict.fromkeys(_ALWAYS_SKIPPED, ""),
    **dict.fromkeys(("hf", "huggingface-cli"), r" (upload\S*|login|repos?|repo-files|tag)( |$)"),
    **dict.fromkeys(("pip", "pip3", "conda", "apt", "apt-get"), r" (install|uninstall|remove|update)( |$)"),
    "uv": r"^ (pip (install|uninstall|sync)|sync|add|remove)( |$)",
    "git": r"^( -[Cc] \S+)* (lfs )?(push|add|commit)( |$)",
    "rsync": r" [^-/ ][^/ ]*:",
}
#: What a file tool does with its last path, and with those before it.
_FILE_TOOLS = {
    **dict.fromkeys(("rm", "rmdir", "mv"), (Use.MOVE, Use.MOVE)),
    **dict.fromkeys(("touch", "chmod", "chown"), (Use.LABEL, Use.LABEL)),
    "mkdir": (Use.CREATE, Use.CREATE),
    "tee": (Use.EDIT, Use.EDIT),
    "cp": (Use.OVERWRITE, Use.READ),
}
#: Their relative arguments stay, for an archive or a link keeps them as text, and some are no paths.
_ABSOLUTE_TOOLS = {
    **dict.fromkeys(("tar", "unzip"), (Use.READ, Use.READ)),
    "ln": (Use.MOVE, Use.READ),
    "mktemp": (Use.CREATE, Use.CREATE),
}
#: Options that name the folder in which a tool works.
_WORKS_IN = {"tar": ("-C", "--directory"), "unzip": ("-d",), "mktemp": ("-p", "--tmpdir")}
#: Options whose value is not a path.
_VALUED = {"mkdir": ("-m", "--mode"), "touch": ("-d", "-t", "--date")}
_FOLDER_SUFFIX = ".stand-ins"


def install(view: View) -> None:
    search = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.endswith(_FOLDER_SUFFIX))
    programs = {}
    for name in (*_SKIPPED, *_FILE_TOOLS, *_ABSOLUTE_TOOLS):
        real = shutil.which(name, path=search) or ""
        if real or name in (*_ALWAYS_SKIPPED, "hf", "huggingface-cli", "pip"):
            programs[name] = f"main({view.root!r}, {view.writable!r}, {name!r}, {real!r}, sys.argv[1:])"
    put_on_path(Path(view.root).with_name("guard"), __name__, programs)


def put_on_path(stem: Path, module: str, programs: Mapping[str, str]) -> None:
    """Each program evaluates its expression, which calls the `main` of `module`."""
    folder = stem.with_suffix(_FOLDER_SUFFIX)
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        start = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); from {module} import main"
        for name, expression in programs.items():
            command = shlex.join([sys.executable, "-ISB", "-c", f"{start}; {expression}"])
            (draft / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (draft / name).chmod(0o755)
        try:
            draft.rename(folder)
        except OSError:  # Another rank was faster.
            shutil.rmtree(draft)
    others = [entry for entry in os.get_exec_path() if entry != str(folder)]
    os.environ["PATH"] = os.pathsep.join([str(folder), *others])


def main(root: str, writable: tuple[str, ...], name: str, real: str, arguments: Sequence[str]) -> None:
    if name in _FILE_TOOLS:
        arguments = _in_view(View(root, writable), name, arguments)
    elif name in _ABSOLUTE_TOOLS:
        arguments = _absolute_in_view(View(root, writable), name, arguments)
    elif re.search(_SKIPPED[name], "".join(f" {argument}" for argument in arguments)):
        print(f"shardgate: skipped {name}, because a check changes nothing outside itself.", file=sys.stderr)
        return
    if not real:
        sys.exit(f"{name}: command not found")
    become([real, *arguments])


def become(words: Sequence[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execvp(words[0], list(words))
    except OSError as error:
        sys.exit(f"{words[0]}: {error.strerror}")


def _absolute_in_view(view: View, name: str, arguments: Sequence[str]) -> list[str]:
    located = list(arguments)
    last_use, other_use = _ABSOLUTE_TOOLS[name]
    for index, argument in enumerate(arguments):
        if found := re.fullmatch(r"(?:(--[\w-]+)=)?(/.*)", argument):
            option, path = found.groups()
            use = last_use if index == len(arguments) - 1 else other_use
            if (option or arguments[index - 1]) in _WORKS_IN.get(name, ()):
                use = Use.EDIT
            located[index] = argument.removesuffix(path) + view.locate(path, use)
    return located


def _in_view(view: View, name: str, arguments: Sequence[str]) -> list[str]:
    paths = []
    for index, argument in enumerate(arguments):
        is_value = index > 0 and arguments[index - 1] in _VALUED.get(name, ())
        if argument and not argument.startswith("-") and not is_value:
            paths.append(index)
    if name in ("chmod", "chown") and not any(re.fullmatch("-[rwx]+|--reference.*", a) for a in arguments):
        del paths[:1]  # The mode or the owner.
    located = list(arguments)
    last_use, other_use = _FILE_TOOLS[name]
    for index in paths:
        use = last_use if index == paths[-1] else other_use
        ending = re.search(r"(/\.?)?$", arguments[index])  # `cp -r a/. b` differs from `cp -r a b`.
        located[index] = view.locate(arguments[index], use) + (ending[0] if ending else "")
    if name == "cp" and paths and Path(located[paths[-1]]).is_dir():
        for index in paths[:-1]:
            folder, slash, last = arguments[index].rstrip("/").rpartition("/")
            source = Path(located[index])
            # cp refuses to copy a folder onto a placeholder, which it takes for a file.
            for path in (source, *source.rglob("*")):
                view.locate(f"{located[paths[-1]]}/{last}/{path.relative_to(source)}", Use.OVERWRITE)
            if source.name != last:  # A link keeps its own name in the target.
                located[index] = f"{view.locate(folder + slash, Use.READ)}/{last}"
    return located
