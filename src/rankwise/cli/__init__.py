"""The command line: `rankwise run`, `watch`, `doctor`, `status`, `checkpoint` and `migrate`."""

import argparse
import functools
import os
import sys
from collections.abc import Sequence

from rankwise import __version__
from rankwise.errors import RankwiseError
from rankwise.messages import notify
from rankwise.timeouts import to_seconds


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    try:
        code = _run_command(options)
        sys.stdout.flush()
        return code
    except RankwiseError as error:
        notify(str(error))
        return 1
    except BrokenPipeError:  # As under `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rankwise", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"rankwise {__version__}")
    commands = parser.add_subparsers(dest="kind", required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="start a script's ranks on this node",
        usage="%(prog)s [-n N] [--restarts N [--stall-limit TIME]] [--share-gpu] [--check-resume] [-m] script ...",
        allow_abbrev=False,
    )
    run.add_argument("-n", "--nprocs", type=_count, metavar="N", help="ranks on each node (default: one per GPU, or 1)")
    run.add_argument(
        "--restarts",
        type=functools.partial(_count, least=0),
        metavar="N",
        help="start a failed or stuck job again, at most N times in a row without a new checkpoint",
    )
    run.add_argument(
        "--stall-limit", type=_duration, metavar="TIME", help="without progress, until a job is stuck (default: 30m)"
    )
    run.add_argument("--share-gpu", action="store_true", help="let ranks share a GPU over nccl, for debugging")
    run.add_argument("--check-resume", action="store_true", help="test whether the script resumes exactly, and exit")
    run.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    watch = commands.add_parser(
        "watch", help="run any command, with hang reports and status for its torch jobs", usage="%(prog)s command ..."
    )
    watch.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")

    doctor = commands.add_parser("doctor", help="check the job that this process would join", allow_abbrev=False)
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")

    status = commands.add_parser("status", help="show where every rank of a job is, or last was", allow_abbrev=False)
    status.add_argument("job", nargs="?", metavar="JOB", help="the scheduler's job id, or an id from the list")
    status.add_argument("--json", action="store_true", help="print the facts as JSON")

    checkpoint = commands.add_parser("checkpoint", help="show or export checkpoints", allow_abbrev=False)
    actions = checkpoint.add_subparsers(dest="action", required=True, metavar="ACTION")
    show = actions.add_parser("show", help="list the steps, and verify each", allow_abbrev=False)
    export = actions.add_parser("export", help="write one module as safetensors", allow_abbrev=False)
    for action in show, export:
        action.add_argument("path", metavar="PATH", help="a directory of steps, one step, or a single file")
    show.add_argument("--json", action="store_true", help="print the facts as JSON")
    export.add_argument("out", metavar="OUT", help="a folder, or a file that ends in .safetensors")
    export.add_argument("--name", default="model", help="the module's name in the state (default: model)")
    export.add_argument("--best", action="store_true", help="take the directory's best step, and not its newest")

    migrate = commands.add_parser("migrate", help="replace a repo's pasted distributed file", allow_abbrev=False)
    migrate.add_argument("path", metavar="PATH", help="the repo's folder, or the one file to change")
    migrate.add_argument("--write", action="store_true", help="make the change, instead of only showing it")
    migrate.add_argument("--swap", action="append", default=[], metavar="NAME", help="replace NAME on your word")
    migrate.add_argument("--json", action="store_true", help="print the result as JSON")

    options = parser.parse_args(arguments)
    if options.kind in ("run", "watch"):
        words = options.script if options.kind == "run" else options.command
        if words[:1] == ["--"]:
            del words[0]
        if not words:
            commands.choices[options.kind].error(f"name a {'script' if options.kind == 'run' else 'command'} to run")
    if options.kind == "run" and options.stall_limit and options.restarts is None:
        run.error("--stall-limit needs --restarts. To end a stuck job and not start it again, add --restarts 0")
    return options


def _run_command(options: argparse.Namespace) -> int:
    # Imported here, so that --help does not wait for torch.
    if options.kind == "run":
        from rankwise.cli.restarts import Limits
        from rankwise.cli.run import run_script

        limits = (
            None if options.restarts is None or options.check_resume else Limits(options.restarts, options.stall_limit)
        )
        run = functools.partial(
            run_script, options.script, options.nprocs, limits, is_module=options.module, shares_gpu=options.share_gpu
        )
        if options.check_resume:
            from rankwise.cli.check_resume import check_resume

            return check_resume(run)
        return run()
    if options.kind == "watch":
        from rankwise.cli.watch import watch

        return watch(options.command)
    if options.kind == "status":
        from rankwise.cli.status import show_status

        return show_status(options.job, as_json=options.json)
    if options.kind == "checkpoint":
        from rankwise.cli.checkpoint import export, show

        if options.action == "show":
            return show(options.path, as_json=options.json)
        return export(options.path, options.out, options.name, takes_best=options.best)
    if options.kind == "migrate":
        from rankwise.cli.migrate import migrate

        return migrate(options.path, options.swap, writes=options.write, as_json=options.json)
    from rankwise.cli.doctor import examine

    return examine(as_json=options.json)


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def _duration(text: str) -> float:
    try:
        return to_seconds(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
