"""Messages name Python parameters in backticks, and the command line prints them as its options."""

import re

from typer import Typer
from typer.main import get_command

_PARAMETER = re.compile(r'`(?P<name>[a-z_]+)(?:=True|="(?P<value>\w+)")?`')
_COMMAND_BY_CALL = {
    "`pzbench.fit(training, target=catalog)`": "`pzbench fit TRAINING --target CATALOG`",
    "`model.calibrate(follow_up)`": "`pzbench calibrate MODEL FOLLOW_UP --out NEW`",
    "`model.calibrate(target=catalog)`": "`pzbench calibrate MODEL --target CATALOG --out NEW`",
}


def convert_parameters_to_options(message: str, app: Typer) -> str:
    """Turn `max_no_loss` into --max-no-loss, and `overwrite=True` into --overwrite.

    `method="paper"` becomes --method paper, and a call in `_COMMAND_BY_CALL` its command.
    """
    options = {
        parameter.name: parameter.opts[0]
        for command in get_command(app).commands.values()  # type: ignore[attr-defined]
        for parameter in command.params
        if parameter.opts[0].startswith("--")
    }

    def format_option(match: re.Match[str]) -> str:
        if match["name"] not in options:
            return match[0]
        return " ".join(filter(None, [options[match["name"]], match["value"]]))

    for call, command_line in _COMMAND_BY_CALL.items():
        message = message.replace(call, command_line)
    return _PARAMETER.sub(format_option, message)
