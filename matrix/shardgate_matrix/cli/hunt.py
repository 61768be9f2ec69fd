"""``shardgate hunt``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from shardgate_compat.protocol import Status
from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared

_Seconds = Annotated[float, Option("--seconds", metavar="N", help="How long to search and shrink.")]
_Examples = Annotated[
    int | None,
    Option("--examples", metavar="N", help="Stop sooner, after this many.", show_default=False),
]
_Jobs = Annotated[bool, Option("--jobs", help="Search fine-tuning jobs of Trainer, TRL and PEFT.")]
_Scripts = Annotated[Path, Option("--scripts", metavar="FOLDER", help="Where the scripts are written.")]


@shared.takes_check_options
def command(
    options: Options,
    config: shared.ConfigFile = None,
    seconds: _Seconds = 60,
    examples: _Examples = None,
    scripts: _Scripts = Path("shardgate-hunt"),
    json_file: shared.JsonFile = None,
    jobs: _Jobs = False,
) -> Status:
    """Search configs, models and world sizes, shrink what fails, and write a script for each cause.

    What an option names is held still, and the rest is varied. --only takes gradients, clipping, pipeline
    and pipeline-clipping. --deadline is 30 here. With --jobs, both are as for a command.

    Exit status: 0 nothing found, 1 a fault, 2 bad input, 3 something could not be searched.
    """
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.common.terminal import progress_line
    from shardgate_matrix.hunt.jobs import job_request
    from shardgate_matrix.hunt.report import hunt_data, render_hunt
    from shardgate_matrix.hunt.run import Budget, run_hunt
    from shardgate_matrix.hunt.scripts import require_folder

    request, pins = job_request(options) if jobs else (make_request(options), {})
    budget = Budget(seconds, examples)
    require_folder(scripts)
    files = shared.prepare_files(config, json=json_file)
    with progress_line() as progress:
        hunt = run_hunt(request, budget, scripts, progress, pins)
    shared.publish(partial(render_hunt, hunt), files, hunt_data(hunt))
    return hunt.status
