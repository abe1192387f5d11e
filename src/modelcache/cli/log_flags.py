"""Gives a long-running command `--log-level` and `--log-format`, and starts its log."""

import copy
from typing import Any, get_args

import click

from modelcache.settings import ENV_PREFIX, Settings, load_settings
lazy from modelcache import logs


def _option(name: str, help: str) -> click.Option:
    choices = click.Choice(get_args(Settings.__annotations__[name]), case_sensitive=False)
    flag, variable = "--" + name.replace("_", "-"), ENV_PREFIX + name.upper()
    return click.Option([flag], type=choices, envvar=variable, help=help)


def with_log(command: click.Command) -> click.Command:
    def run(log_level: str | None, log_format: str | None, **arguments: Any) -> Any:
        if "config" in arguments:
            flags = {
                name: arguments[name] for name in arguments.keys() & Settings.__struct_fields__
            }
            flags |= {"log_level": log_level, "log_format": log_format}
            settings = load_settings(arguments["config"], **flags)
            log_level, log_format = settings.log_level, settings.log_format
        logs.start(log_level, log_format)
        assert command.callback
        return command.callback(**arguments)

    logged = copy.copy(command)
    logged.callback = run
    logged.params = [
        *command.params,
        _option("log_level", "The least that is logged [default: info]."),
        _option("log_format", "How each line is written [default: text]."),
    ]
    return logged
