"""Flags in, text out. Each command's module is imported only when it runs."""

import importlib
import sys
lazy import logging

import click

from modelcache.errors import ModelcacheError
lazy from modelcache import logs
lazy from modelcache.cli.log_flags import with_log

_COMMANDS_BY_MODULE = {
    "store": ("publish", "import", "verify"),
    "services": ("mount", "keeper", "serve"),
    "node": (
        *("status", "ls", "path", "prefetch", "pin", "unpin", "evict", "events", "source"),
        "misses",
    ),
    "versions": ("tag", "log", "copy", "rm", "gc"),
    "keys": ("keygen", "sign"),
    "loads": ("loads",),
    "completion": ("completion",),
    "pull": ("pull",),
    "doctor": ("doctor",),
    "deploy": ("tiers", "untaint", "webhook"),
    "csi": ("csi",),
    "mirror": ("mirror",),
    "volume_manager": ("volume-manager",),
}
_LONG_RUNNING = (
    "mount",
    "keeper",
    "serve",
    "mirror",
    "csi",
    "webhook",
    "untaint",
    "volume-manager",
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in _COMMANDS_BY_MODULE.values() for name in names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _COMMANDS_BY_MODULE.items():
            if cmd_name in names:
                members = vars(importlib.import_module(f"{__name__}.{module}")).values()
                commands = (member for member in members if isinstance(member, click.Command))
                command = next((each for each in commands if each.name == cmd_name), None)
                if command and cmd_name in _LONG_RUNNING:
                    return with_log(command)
                return command
        return None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="modelcache")
@click.pass_context
def _modelcache(context: click.Context) -> None:
    """Serve models as plain files from a verified, content-addressed cache."""
    # A command that only asks a mount logs nothing, and the import would be a tenth of its time.
    if context.invoked_subcommand not in _COMMANDS_BY_MODULE["node"]:
        logs.start_plain()


def main() -> None:
    try:
        sys.exit(_modelcache(prog_name="modelcache", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(2)
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except (ModelcacheError, OSError) as error:
        message, status = str(error), 1
    except click.Abort:
        message, status = "interrupted", 130
    logs.start_plain()
    logging.error("%s", message)
    sys.exit(status)
