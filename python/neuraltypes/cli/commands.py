"""Reads the command line, runs the command, and turns its outcome into output and an exit status."""

import argparse
import importlib.metadata
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import NoReturn

from neuraltypes.cli.outcomes import Outcome, UsageError, one_line

PASSED, FOUND_FAULTS, COULD_NOT_RUN = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's, and return its exit status."""
    options = argparse.Namespace(json=False, traceback=False)
    try:
        options = _parser().parse_args(argv)
    except UsageError as error:
        return _failed(error, options)
    if options.command == "run":
        return _run_script(options, owns_process=argv is None)
    try:
        with redirect_stdout(sys.stderr):  # What a model or its libraries print is not part of the result.
            outcome = _run(options)
    # A script that exits when it is imported must not pass for a success.
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return _failed(error, options)
    _show(_as_json({"ok": outcome.ok, **outcome.data}) if options.json else outcome.text)
    return PASSED if outcome.ok else FOUND_FAULTS


def _run(options: argparse.Namespace) -> Outcome:
    """Run a command other than `run`. Each imports only what it needs, so that it starts quickly."""
    if options.command == "inspect":
        from neuraltypes.cli.inspect_command import inspect_archive

        return inspect_archive(options.file)
    if options.command == "lint":
        from neuraltypes.cli.lint_command import lint

        return lint(options.package, hook=options.hook)
    from neuraltypes.cli.check_command import check

    return check(options.target, dict(options.size), options.trust, options.causal, options.graph)


def _run_script(options: argparse.Namespace, owns_process: bool) -> int:
    """Run the command `run`. If the script fails, its exit status is returned in place of ours."""
    from neuraltypes.cli.run_command import Program, keeping_main, run

    words = options.program[options.program[:1] == ["--"] :]
    if not words:
        return _failed(
            UsageError("run needs a script, or -m and a module; see `neuraltypes run --help`"), options
        )
    program = Program(words[0], options.module, words[1:])
    try:
        with (
            nullcontext() if owns_process else keeping_main(),
            _stdout_to_stderr() if options.json else nullcontext(),
        ):
            report, status, failure = run(
                program, options.steps, options.packages, options.ignore, options.compiled
            )
    except Exception as error:  # noqa: BLE001
        return _failed(error, options)
    rank = os.environ.get("RANK", "")  # torchrun sets it. One write keeps the ranks' outputs apart.
    if options.json:
        data = report.to_dict() | {"ok": report.ok and not status, "script_status": status}
        data |= ({"error": failure} if failure else {}) | ({"rank": int(rank)} if rank.isdecimal() else {})
        _show(json.dumps(data))
        if owns_process:  # The script's threads and exit handlers may still print.
            os.dup2(2, 1)
    else:
        sys.stdout.flush()
        # The script may have silenced the warnings, or buried them in its log.
        summary = "\n\n".join(map(str, (*report.findings, report)))
        sys.stderr.write(f"\nneuraltypes{f', rank {rank}' if rank else ''}:\n{summary}\n")
    return status or (PASSED if report.ok else FOUND_FAULTS)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send stdout to stderr, including what C code and child processes print."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="neuraltypes",
        description="Check PyTorch models and training scripts.",
        epilog="Exit status: 0 if all is well, 1 if faults were found, 2 if the command could not run.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("neuraltypes"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    run = command("run", "run a training script, and watch it for silent bugs")
    run.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="as for python")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    run.add_argument("--steps", type=_count, metavar="N", help="stop after N optimizer steps")
    run.add_argument(
        "--packages",
        action="append",
        default=[],
        metavar="A,B",
        help="check the annotations in these packages, as if each function had @typecheck",
    )
    run.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[@PLACE]",
        help="do not report a rule, or not at one file, line or module; repeatable",
    )
    run.add_argument(
        "--no-compiled",
        dest="compiled",
        action="store_false",
        help="leave torch.compile code compiled, and do not look inside it",
    )
    check = command("check", "trace and verify a model")
    check.add_argument(
        "target",
        help="package.module:factory, file.py:factory, a YAML config, a .nemo or .safetensors file, "
        "or hf:NAME for a transformers model by its name or folder (needs the extra `transformers`)",
    )
    check.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help="the size of an axis; repeatable",
    )
    check.add_argument(
        "--causal", action="store_true", help="also check that no output depends on a later step"
    )
    check.add_argument(
        "--graph", metavar="FILE", help="draw the dataflow to an .svg, .png, .pdf or .dot file"
    )
    check.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="let an archive import this; repeatable",
    )
    lint = command("lint", "find declarations that cannot be read, or do not fit their function")
    lint.add_argument("package", help="a package or module, which is imported with all its submodules")
    lint.add_argument("--hook", action="store_true", help="also read what the import hook would check")
    inspect = command("inspect", "show what an archive holds, without building its model")
    inspect.add_argument("file", help="a .nemo archive or a .safetensors file")
    for each in run, check, lint, inspect:
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        each.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"([^=]+)=0*([1-9][0-9]{0,17})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a positive size, as in B=4")
    return match[1], int(match[2])


def _failed(error: BaseException, options: argparse.Namespace) -> int:
    if options.traceback:
        traceback.print_exception(error)
    print(f"neuraltypes: error: {one_line(error)}", file=sys.stderr)
    if options.json:
        _show(_as_json({"ok": False, "error": one_line(error)}))
    return COULD_NOT_RUN


def _as_json(data: object) -> str:
    """JSON has no infinity and no bytes, which a config may hold, so these become text."""
    return json.dumps(json.loads(json.dumps(data, default=repr), parse_constant=str), indent=2)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has enough. Python would try again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
