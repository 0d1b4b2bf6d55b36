"""The `ccn` command's arguments. `ccn_tasks.commands` does the work."""

import argparse
import sys
from collections.abc import Sequence

from ccn_tasks import __version__
from ccn_tasks.errors import InputError, quote

Parser = argparse.ArgumentParser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_joined(sys.argv[1:] if arguments is None else arguments))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        from ccn_tasks.commands import analysis, pipeline

        getattr(analysis if hasattr(analysis, options.command) else pipeline, options.command)(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"Error: {_explain(error)}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, InputError):
        return error.detail
    if isinstance(error, ModuleNotFoundError):
        return f"This command needs the full install (pip install .), but the module {quote(error.name)} is missing."
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {quote(error.filename)}" if error.filename else "")
    return f"{type(error).__name__}: {error}"


def _joined(arguments: Sequence[str]) -> list[str]:
    """Tie an expression to its option, since argparse would take `-exp(-y)` for another option."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in ("--utility", "--cost", "--eligible", "--rule"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def _parser() -> Parser:
    parser = Parser(
        "ccn", description="Outcome distributions under each treatment, and the best treatment for a utility."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, *positionals: str, output: str | None = None) -> Parser:
        added = commands.add_parser(name, help=about, description=about)
        for positional in positionals:
            added.add_argument(positional, metavar=positional.upper())
        if output:
            added.add_argument("-o", "--output", required=True, metavar=output)
        return added

    run = command("run", "Run the training flow on ihdp, edu or a study file.", "source")
    run.add_argument("-o", "--output", metavar="DIR", help="default: runs/NAME")
    run.add_argument("--repetitions", type=int, metavar="N")
    run.add_argument("--table", metavar="FILE", help="IHDP's official files, EDU's prepared file, or the study's table")
    run.add_argument("--first-seed", type=int, default=0, metavar="N", help="of a benchmark's draws")
    run.add_argument("--dask", metavar="ADDRESS", help="a Dask scheduler to do the work")
    _settings(run)

    fit = command("fit", "Train on a table, and write a bundle.", "table", output="BUNDLE")
    evaluate = command("evaluate", "Judge the policy by cross-fitting, and write a report.", "table", output="DIR")
    for each in (fit, evaluate):
        _roles(each)
        _settings(each)
    evaluate.add_argument(
        "--subgroup", action="append", default=[], metavar="COL", help="default: the top three drivers"
    )

    score = command(
        "score", "Score a cohort with a bundle, or with a store's current one.", "bundle", "cohort", output="FILE"
    )
    score.add_argument("--quantile", action="append", default=[], type=float, metavar="Q")
    score.add_argument(
        "--interval", action="store_true", help="add the gain's 95%% interval, and bounds on the chance of benefit"
    )
    score.add_argument("--explore", type=float, metavar="SHARE", help="randomise this share of the decisions")
    score.add_argument("--seed", type=int, default=0, metavar="N", help="for --explore")
    score.add_argument("--id", metavar="COL", help='default: the id in training; "" for none')
    score.add_argument("--reasons", type=int, default=0, metavar="N", help="add each person's N main drivers")
    compile_ = command("compile", "Write one ONNX graph from raw columns to the decision.", "bundle", output="FILE")
    for each in (evaluate, score, compile_):
        each.add_argument(
            "--utility", action="append", default=[], metavar="[ARM:]EXPR", help="higher is better; default: y"
        )
        each.add_argument(
            "--cost", action="append", default=[], metavar="[ARM:]EXPR", help="default: 1, and 0 for the reference"
        )
        each.add_argument(
            "--eligible",
            action="append",
            default=[],
            metavar="[ARM:]TEST",
            help="the arm is open only where this holds",
        )
        about = (
            "a rule of yours to value beside ours" if each is evaluate else "follow this rule, in place of the model"
        )
        each.add_argument("--rule", action="append", default=[], metavar="[NAME:]EXPR", help=about)
    for each in (score, compile_):
        each.add_argument("--reference", metavar="ARM", help="the arm that costs nothing, and is always open")
    for each in (evaluate, score):
        each.add_argument("--budget", type=float, metavar="N", help="a cap on the whole table's cost")
    for each in (fit, evaluate, score):
        _reading(each)

    command("data", "Write the raw tables that data.dvc pins.")
    stage = command("stage", "Run one stage of dvc.yaml.")
    stage.add_argument("stage", choices=("validate", "prepare", "train", "evaluate", "export", "score"))
    stage.add_argument("dataset")

    unattended = {
        "serve": "Serve a study's scheduled retraining and scoring.",
        "retrain": "Run a study's retraining once.",
        "inbox": "Score a study's inbox once.",
        "review": "Report how a study's scored cohorts turned out.",
        "history": "List a study's bundles and promotions.",
        "rollback": "Make the previous bundle current again.",
    }
    parsers = {name: command(name, about) for name, about in unattended.items()}
    for each in parsers.values():
        each.add_argument("study", nargs="?", default="study.yaml", metavar="STUDY.yaml", help="default: study.yaml")
    parsers["serve"].add_argument("--port", type=int, default=4200, help="of the local server, if none is configured")
    parsers["review"].add_argument("--outcomes", metavar="TABLE", help="default: operations.outcomes")
    parsers["rollback"].add_argument("--to", metavar="BUNDLE", help="any kept bundle")
    return parser


def _roles(parser: Parser) -> None:
    group = parser.add_argument_group("roles")
    for role in ("treatment", "outcome", "id", "cluster", "weight"):
        group.add_argument(f"--{role}", metavar="COL", required=role in ("treatment", "outcome"))
    group.add_argument("--event", metavar="COL", help="the outcome is a time: 1 if the event was seen, 0 if censored")
    group.add_argument("--horizon", type=float, metavar="TIME", help="with --event; default: as far as the follow-up")
    group.add_argument("--reference", metavar="ARM", help="the arm that effects are measured against")
    for flag, name, about in (
        ("covariate", "covariates", "default: every column with no other role"),
        ("ignore", "ignore", "not a covariate"),
        ("categorical", "categorical", "its numbers are codes"),
        ("allow", "allow", "a covariate, though it looks like an id or a leak"),
        ("propensity", "propensity", "known assignment probabilities; ARM:COL for each of many arms"),
    ):
        group.add_argument(f"--{flag}", dest=name, action="append", default=[], metavar="COL", help=about)


def _settings(parser: Parser) -> None:
    group = parser.add_argument_group("settings")
    for name, kind in (
        ("seed", int),
        ("steps", int),
        ("members", int),
        ("alpha", float),
        ("beta", float),
        ("device", str),
    ):
        group.add_argument(f"--{name}", type=kind)
    group.add_argument("--method", choices=("FCCN", "CCN"), type=str.upper)
    group.add_argument("--learner", choices=("T", "S"), type=str.upper)
    group.add_argument("--architecture", choices=("monotone", "paper"))
    group.add_argument("--z", choices=("uniform", "learned"))
    group.add_argument("--outcome-type", choices=("auto", "real", "positive", "count"))


def _reading(parser: Parser) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument("--encoding", default="utf-8")
    group.add_argument("--decimal", choices=(".", ","), metavar=".|,")
    group.add_argument("--dates", choices=("day-first", "month-first"))
    group.add_argument("--first-year", type=int, metavar="YEAR", help="of the century that two-digit years lie in")
    group.add_argument("--sheet")
