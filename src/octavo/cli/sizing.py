"""`octavo plan` and `octavo tune`"""

from octavo.cli.command import Command

COMMANDS: tuple[Command, ...] = ()
