"""``shardgate check``."""

from shardgate_matrix.cli import shared
from shardgate_matrix.options import Options


def command(
    config: shared.ConfigFile = None,
    via: shared.Via = None,
    model: shared.Models = None,
    world: shared.Worlds = None,
    accumulate: shared.Accumulate = None,
    precision: shared.Precision = None,
    settings: shared.Settings = None,
    device: shared.Device = "cpu",
    only: shared.Only = None,
    requirements: shared.Requirements = None,
    python: shared.Python = None,
    seed: shared.Seed = 0,
    deadline: shared.Deadline = None,
    json_file: shared.JsonFile = None,
) -> int:
    """Train a miniature with a config, and compare with float64 truth.

    Exit status: 0 all passed, 1 a fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.checking import run_check
    from shardgate_matrix.render import render
    from shardgate_matrix.report import EXIT_STATUS, report_data
    from shardgate_matrix.request import make_request
    from shardgate_matrix.terminal import progress_line, show, width_of

    request = make_request(
        Options(
            config=config,
            via=tuple(via or ()),
            models=tuple(model or ()),
            worlds=tuple(world or ()),
            only=tuple(only or ()),
            accumulate=accumulate,
            precision=precision,
            settings=tuple(settings or ()),
            device=device,
            requirements=tuple(requirements or ()),
            python=python,
            seed=seed,
            deadline=deadline,
        )
    )
    stream = shared.prepare_json(json_file, config)
    with progress_line() as progress:
        report = run_check(request, progress)
    # Neither form of the results is lost because the other cannot be written.
    try:
        show(render(report, width_of(stream)), stream)
    finally:
        shared.write_json(json_file, report_data(report))
    return EXIT_STATUS[report.status]
