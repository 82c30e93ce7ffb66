"""`octavo serve`"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from octavo.cli.command import Command, Given, own_settings
from octavo.cli.flags import Flag, flags_of
from octavo.cluster import ClusterSettings, serve_replicas
from octavo.core.errors import StartupError, raise_all
from octavo.core.model_list import ModelListSettings
from octavo.core.server_settings import ServerSettings
from octavo.core.settings import EngineSettings, flag_of, setting

if TYPE_CHECKING:
    from octavo.api.server.lineup import Listed


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    dry_run: bool = setting(False, "print the settings in force and every incompatibility, and load no weights")


def run(given: Given) -> None:
    from octavo.api.server.lineup import line_up

    engine, server, listing = given[EngineSettings], given[ServerSettings], given[ModelListSettings]
    models = own_settings(listing.models, SERVE.flags, []) if listing.models else []  # `read` has told of problems
    if given[ServeSettings].dry_run:
        _dry_run(given, models)
    elif given[ClusterSettings].data_parallel_size > 1:
        line_up(engine, server, models)  # refuses a bad list once, before any replica starts
        serve_replicas(given.settings)
    elif engine.node_rank:
        from octavo.api.server.single import within_budget
        from octavo.executors import follow

        follow(within_budget(line_up(engine, server, models or [{}])[0].engine, listing.memory_budget))
    else:
        from octavo.api import serve

        serve(engine, server, models, listing.memory_budget)


def _dry_run(given: Given, models: list[dict[str, Any]]) -> None:
    from octavo.api.server.lineup import line_up

    try:
        lineup = line_up(given[EngineSettings], given[ServerSettings], models or [{}])
    except StartupError as error:
        return raise_all([*given.problems, str(error)])
    if len(lineup) > 1:
        _try_several(given, lineup)
    else:
        _try_one(given, lineup[0].engine, lineup[0].server)


def _try_one(given: Given, engine: EngineSettings, server: ServerSettings) -> None:
    from octavo.api.dialects.openai.adapters import load_modules
    from octavo.api.server.single import resolve, within_budget
    from octavo.api.web.edge import tls_context
    from octavo.engine.preflight import preflight

    report = preflight(engine)
    with report.attempt():
        within_budget(engine, given[ModelListSettings].memory_budget)
    with report.attempt():
        server = resolve(server, report.settings)
        tls_context(server)
        if report.adapters:
            load_modules(report.adapters, server)
    _print_settings(given, report.settings, server)
    print("", *report.facts, sep="\n", flush=True)
    raise_all(given.problems + report.problems)
    print("No incompatibilities. Whether the model fits in memory is found when it loads.")


def _try_several(given: Given, lineup: "list[Listed]") -> None:
    from octavo.api.server.single import check_lora_dir
    from octavo.api.server.survey import survey
    from octavo.api.web.edge import tls_context
    from octavo.api.web.host import with_defaults

    server, problems = with_defaults(given[ServerSettings]), [*given.problems]
    _print_settings(given, given[EngineSettings], server)
    for listed in lineup:
        print(f"\nFor {listed.names[0]}:")
        for settings in (listed.engine, listed.server):
            for flag in flags_of(type(settings)):
                if flag.name in listed.own | {"served_model_name"}:
                    print(_row(flag, settings))
    try:
        found = survey(lineup, given[ModelListSettings].memory_budget, download=False)
        print("", *found.facts, sep="\n", flush=True)
        problems += found.problems
        check_lora_dir(server)
        tls_context(server)
    except StartupError as error:
        problems.append(str(error))
    raise_all(problems)
    print("No incompatibilities.")


def _print_settings(given: Given, engine: EngineSettings, server: ServerSettings) -> None:
    for settings in (engine, given[ModelListSettings], server, given[ClusterSettings]):
        for flag in flags_of(type(settings)):
            origin = given.origins.get(flag.name, "-")
            note = "" if origin.startswith(("-", "MODEL")) else f"  (from {origin.rpartition(': ')[0] or origin})"
            if flag.name != "models":  # each is shown by itself, with its secrets hidden
                print(_row(flag, settings) + note)


def _row(flag: Flag, settings: object) -> str:
    value = getattr(settings, flag.name)
    return f"{flag_of(flag.name):<40}{'(hidden)' if flag.secret and value else _shown(value)}"


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == ():
        return "-"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


SERVE = Command(
    "serve",
    "MODEL [MODEL ...] [flags]",
    "serve a model, or several, over OpenAI's API",
    (EngineSettings, ModelListSettings, ServerSettings, ClusterSettings, ServeSettings),
    run,
)
