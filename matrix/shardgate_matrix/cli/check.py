"""``shardgate check``."""

from shardgate_matrix.cli import shared
from shardgate_matrix.options import Options


@shared.takes_check_options
def command(options: Options, config: shared.ConfigFile = None, json_file: shared.JsonFile = None) -> int:
    """Train a miniature with a config, and compare with float64 truth.

    Exit status: 0 all passed, 1 a fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.checking import run_check
    from shardgate_matrix.render import render
    from shardgate_matrix.report import EXIT_STATUS, report_data
    from shardgate_matrix.request import make_request
    from shardgate_matrix.terminal import progress_line, width_of

    request = make_request(options)
    stream = shared.prepare_json(json_file, config)
    with progress_line() as progress:
        report = run_check(request, progress)
    shared.deliver(render(report, width_of(stream)), stream, json_file, report_data(report))
    return EXIT_STATUS[report.status]
