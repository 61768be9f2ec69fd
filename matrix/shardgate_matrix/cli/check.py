"""``shardgate check``."""

from dataclasses import replace

from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared


@shared.takes_check_options
def command(options: Options, config: shared.ConfigFile = None, json_file: shared.JsonFile = None) -> int:
    """Train a miniature with a config, and compare with float64 truth.

    Under torchrun, the checks use the ranks that it started.

    Exit status: 0 all passed, 1 a fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.check.display import render
    from shardgate_matrix.check.report import EXIT_STATUS, report_data
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.check.run import run_check
    from shardgate_matrix.check.torchrun import delay_termination, find_seat, run_quietly
    from shardgate_matrix.common.terminal import progress_line, width_of

    if seat := find_seat():
        delay_termination()
    request = seat.adopt(make_request(options)) if seat else make_request(options)
    if seat and seat.rank:
        return run_quietly(request, seat)
    stream = shared.prepare_json(json_file, config)
    with progress_line() as progress:
        report = run_check(request, progress)
    if seat:
        report = replace(report, notes=(seat.note, *report.notes))
    shared.deliver(render(report, width_of(stream)), stream, json_file, report_data(report))
    return EXIT_STATUS[report.status]
