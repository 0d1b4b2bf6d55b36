"""The `ccn` command's arguments. `ccn_tasks.commands` does the work."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from ccn_tasks import __version__
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.errors import InputError, quote
from ccn_tasks.options import Option, options_of
from ccn_tasks.settings import Settings


class _Once(argparse.Action):
    """An argparse action that rejects a repeated flag. By default argparse would silently keep the last value."""

    given = False

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if self.given:
            first = getattr(namespace, self.dest)
            raise argparse.ArgumentError(self, f"takes one value, but was given {quote(first)} and {quote(value)}")
        self.given = True
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """An argument parser that rejects a repeat of any flag that takes one value. Each instance can parse only once."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("action", None, _Once)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one `ccn` command, and return its exit status."""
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
    """Join each expression to its flag with `=`, since argparse would take `-exp(-y)` for another flag."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in ("--utility", "--cost", "--eligible", "--rule", "--doses"):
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
    run.add_argument("--repetitions", type=int, metavar="N", help="how many times to split, train and evaluate")
    run.add_argument("--table", metavar="FILE", help="IHDP's official files, EDU's prepared file, or the study's table")
    run.add_argument("--first-seed", type=int, default=0, metavar="N", help="the seed of a benchmark's first draw")
    run.add_argument("--dask", metavar="ADDRESS", help="a Dask scheduler to do the work")
    add_flags(run, Settings)

    fit = command("fit", "Train on a table, and write a bundle.", "table", output="BUNDLE")
    evaluate = command(
        "evaluate", "Estimate the effects and the policy's value, and write a report.", "table", output="DIR"
    )
    for each in (fit, evaluate):
        add_flags(each, Roles, can_omit=each is evaluate)
        add_flags(each, Settings)
    evaluate.add_argument(
        "--subgroup",
        action="append",
        default=[],
        metavar="COL",
        help="a column to report effects by; default: the top three drivers",
    )
    evaluate.add_argument(
        "--bundle",
        help="estimate the value of this bundle's policy, with the roles that it was trained with; trains nothing",
    )
    evaluate.add_argument("--details", action="store_true", help="print the whole verdict, with every check")
    evaluate.add_argument("--title", metavar="TEXT", help="the title of the report")
    evaluate.add_argument(
        "--label",
        action="append",
        default=[],
        metavar='"NAME: TEXT"',
        help="what to call a column or an arm in the report",
    )

    score = command(
        "score", "Score a cohort with a bundle, or with a store's current one.", "bundle", "cohort", output="FILE"
    )
    score.add_argument(
        "--quantile",
        action="append",
        default=[],
        type=float,
        metavar="Q",
        help="also write this quantile of each arm's outcome",
    )
    score.add_argument(
        "--interval", action="store_true", help="add the gain's 95%% interval, and bounds on the probability of benefit"
    )
    score.add_argument("--explore", type=float, metavar="SHARE", help="randomise this share of the decisions")
    score.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed for --explore")
    score.add_argument("--id", metavar="COL", help='the id column; default: the one in training; "" for none')
    score.add_argument("--reasons", type=int, default=0, metavar="N", help="add each person's N main drivers")
    compile_ = command("compile", "Write one ONNX graph from raw columns to the decision.", "bundle", output="FILE")
    for each in (fit, evaluate, score, compile_):
        kept = "kept in the bundle" if each is fit else "" if each is evaluate else "each replaces the bundle's own"
        policy = each.add_argument_group("policy", kept or None)
        policy.add_argument(
            "--utility",
            action="append",
            default=[],
            metavar="[ARM:]EXPR",
            help="what an outcome is worth; higher is better; default: y",
        )
        policy.add_argument(
            "--cost",
            action="append",
            default=[],
            metavar="[ARM:]EXPR",
            help="what an arm takes from the budget; default: 1, and 0 for the reference",
        )
        policy.add_argument(
            "--eligible",
            action="append",
            default=[],
            metavar="[ARM:]TEST",
            help="the arm may be chosen only for rows that pass this test",
        )
        policy.add_argument("--doses", metavar="A,B,...", help="the amounts on offer, where the treatment is a dose")
        if each is not compile_:
            policy.add_argument(
                "--budget", type=float, metavar="N", help="a cap on the total cost of the decisions for all rows"
            )
        policy.add_argument(
            "--cutoff", type=float, metavar="X", help="a shadow price: the least utility that a unit of cost must buy"
        )
    for each in (evaluate, score, compile_):
        about = (
            "a treatment rule of your own, to compare with the model's policy"
            if each is evaluate
            else "decide by this treatment rule, in place of the model"
        )
        each.add_argument("--rule", action="append", default=[], metavar="[NAME:]EXPR", help=about)
    for each in (score, compile_):
        each.add_argument("--after", type=int, metavar="K", help="in a roll-out, the periods since treatment began")
        each.add_argument("--reference", metavar="ARM", help="the arm that costs nothing, and is always open")
    for each in (fit, evaluate, score):
        add_flags(each, Reading)
    score.add_argument("--into", metavar="TABLE", help="the table for the scores, if the output is a database's URL")

    command("data", "Write the raw tables that data.dvc pins.")
    stage = command("stage", "Run one stage of dvc.yaml.")
    stage.add_argument(
        "stage", choices=("snapshot", "options", "validate", "prepare", "train", "evaluate", "export", "score")
    )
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
    parsers["serve"].add_argument(
        "--port", type=int, default=4200, help="the port of the local Prefect server, if no other is configured"
    )
    parsers["review"].add_argument(
        "--outcomes", metavar="TABLE", help="the observed outcomes; default: operations.outcomes"
    )
    for each in (run, fit, evaluate, score, parsers["review"]):
        each.add_argument("--query", metavar="SQL", help="selects the rows, if the table is a database's URL")
    parsers["rollback"].add_argument("--to", metavar="BUNDLE", help="a bundle of the store to make current instead")
    return parser


def add_flags(parser: Parser, declaring: type, *, can_omit: bool = False) -> None:
    """Add a flag for each option that a dataclass declares. A flag that is not given leaves the field's default."""
    group = parser.add_argument_group(declaring.__name__.lower())
    for option in options_of(declaring):
        flag = "--" + (option.flag or option.name).replace("_", "-")
        group.add_argument(
            flag,
            dest=option.name,
            help=option.about,
            required=option.required and not can_omit,
            **_how_to_parse(option),
        )


def _how_to_parse(option: Option) -> dict[str, Any]:
    if option.kind is bool:
        return {"action": "store_true"}
    how: dict[str, Any] = {"type": option.kind, "metavar": option.metavar}
    if option.repeated:
        how |= {"action": "append", "default": []}
    if option.choices:
        spelt = {choice.casefold(): choice for choice in option.choices}
        how |= {
            "choices": option.choices,
            "type": lambda given: spelt.get(given.casefold().replace("ized", "ised"), given),
        }
    return how
