"""`octavo serve`"""

import json
from dataclasses import dataclass
from typing import Any

from octavo.cli.command import Command, Given
from octavo.cli.flags import flags_of
from octavo.cluster import ClusterSettings, serve_replicas
from octavo.core.errors import StartupError, raise_all
from octavo.core.server_settings import ServerSettings
from octavo.core.settings import EngineSettings, flag_of, setting


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    dry_run: bool = setting(False, "print the settings in force and every incompatibility, and load no weights")


def run(given: Given) -> None:
    if given[ServeSettings].dry_run:
        _dry_run(given)
    elif given[EngineSettings].node_rank:
        from octavo.executors import follow

        follow(given[EngineSettings])
    elif given[ClusterSettings].data_parallel_size > 1:
        serve_replicas(given.settings)
    else:
        from octavo.api import serve

        serve(given[EngineSettings], given[ServerSettings])


def _dry_run(given: Given) -> None:
    from octavo.api.edge import tls_context
    from octavo.api.openai.adapters import load_modules
    from octavo.api.server import resolve
    from octavo.engine.preflight import preflight

    report = preflight(given[EngineSettings])
    server, problems = given[ServerSettings], given.problems + report.problems
    try:
        server = resolve(server, report.settings)
        tls_context(server)
        if report.adapters:
            load_modules(report.adapters, server)
    except StartupError as error:
        problems.append(str(error))
    for settings in (report.settings, server, given[ClusterSettings]):
        for flag in flags_of(type(settings)):
            value = getattr(settings, flag.name)
            origin = given.origins.get(flag.name, "-")
            note = "" if origin.startswith(("-", "MODEL")) else f"  (from {origin.rpartition(': ')[0] or origin})"
            print(f"{flag_of(flag.name):<40}{'(hidden)' if flag.secret and value else _shown(value)}{note}")
    print("", *report.facts, sep="\n", flush=True)
    raise_all(problems)
    print("No incompatibilities. Whether the model fits in memory is found when it loads.")


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == ():
        return "-"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


SERVE = Command(
    "serve",
    "MODEL [flags]",
    "serve a model over OpenAI's API",
    (EngineSettings, ServerSettings, ClusterSettings, ServeSettings),
    run,
)
