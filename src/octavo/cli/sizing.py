"""`octavo plan` and `octavo tune`: their flags. The work is in `octavo.bench`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from octavo.bench.settings import MAX_PROMPTS, LoadSettings, PromptSettings, Targets
from octavo.cli.command import Command, ParsedArgs, UsageError
from octavo.cli.parser import parse_command_line
from octavo.config.server_settings import DataParallelSettings
from octavo.config.settings import EngineSettings, flag_of, setting, validate
from octavo.config.values import parse_size
from octavo.core.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class MemoryPlanSettings:
    sequence_tokens: tuple[str, ...] = setting(
        (),
        "sequence lengths (prompt plus output) to plan for (default: a few, up to the context length)",
        group="hardware",
    )
    gpu: str | None = setting(None, "plan for a GPU such as H100, A100-80GB or L4 (default: this machine's device)")
    device_memory: int | None = setting(
        None, "plan for a device with this much memory", size=True, minimum=1, maximum=1 << 50
    )

    def __post_init__(self) -> None:
        validate(self)
        try:
            if min(self.lengths, default=1) < 1:
                raise ValueError("must be at least 1")
        except ValueError as error:
            raise StartupError(f"--sequence-tokens {error}") from None

    @property
    def lengths(self) -> list[int]:
        return [parse_size(text) for text in self.sequence_tokens]


@dataclass(frozen=True, kw_only=True)
class TrafficSettings:
    sweep: str | None = setting(
        None, "a result file of `octavo bench sweep`, to plan replicas from; no MODEL is needed", group="traffic"
    )
    request_rate: float | None = setting(None, "peak requests per second to plan for", minimum=1e-6, maximum=1e9)
    hourly_cost: float | None = setting(None, "cost of one replica per hour, in any currency", minimum=0, maximum=1e12)
    swept_replicas: int = setting(1, "number of replicas that served the sweep", minimum=1, maximum=1_000_000)

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    out: str = setting("octavo.yaml", "the config file to write", group="tuning")
    overwrite: bool = setting(False, "replace the config file if it exists")
    trial_seconds: float = setting(20, "approximate duration of each trial", minimum=0, maximum=86_400)
    num_prompts: int | None = setting(
        None,
        "number of prompts in each trial (default: enough for --trial-seconds)",
        minimum=1,
        maximum=MAX_PROMPTS,
        group="load",
    )

    def __post_init__(self) -> None:
        validate(self)


class _PlanCommand(Command):
    def read(self, argv: Sequence[str]) -> ParsedArgs:
        """Planning from a sweep needs no model. Without one, the engine's flags are rejected."""
        names = {each.flag.name for each in parse_command_line(argv, self.flags, [])}
        if "sweep" in names and not names & {"model", "config"}:
            traffic = Command(self.name, self.arguments, self.summary, (TrafficSettings,), self.run)
            if others := sorted(names - traffic.flags.by_name.keys()):
                raise UsageError(f"{flag_of(others[0])} applies only to a memory plan: add a MODEL, or remove it")
            return traffic.read(argv)
        return super().read(argv)


def run_plan(args: ParsedArgs) -> None:
    traffic = args[TrafficSettings]
    if traffic != TrafficSettings() and not (traffic.sweep and traffic.request_rate):
        raise UsageError("planning replicas needs both --sweep and --request-rate")
    parts = [_memory_plan(args)] if EngineSettings in args.settings else []
    if traffic.sweep and traffic.request_rate:
        from octavo.bench.replica_plan import describe_replicas
        from octavo.bench.sweep import Sweep

        sweep = Sweep.read(traffic.sweep)
        parts.append(describe_replicas(sweep, traffic.request_rate, traffic.swept_replicas, traffic.hourly_cost))
    print("\n\n".join(map("\n".join, parts)))


def _memory_plan(args: ParsedArgs) -> list[str]:
    from octavo.bench.plan import Hardware, describe_memory, read_model_spec

    engine, plan = args[EngineSettings], args[MemoryPlanSettings]
    spec = read_model_spec(engine)
    hardware = Hardware(plan.gpu, plan.device_memory, args[DataParallelSettings].data_parallel_size)
    return describe_memory(spec, engine, hardware, plan.lengths)


def run_tune(args: ParsedArgs) -> None:
    from octavo.bench.files import write_file
    from octavo.bench.tune import Tuner
    from octavo.cli.signals import run_cancellable

    settings = args[TuneSettings]
    out = Path(settings.out).expanduser()
    if out.exists() and not (settings.overwrite and out.is_file()):
        remedy = "pass another --out, or add --overwrite" if out.is_file() else "pass another --out"
        raise UsageError(f"{out} exists: {remedy}")
    if not (out.parent.is_dir() and os.access(out if out.exists() else out.parent, os.W_OK)):
        raise UsageError(f"{out} cannot be written: pass an --out in an existing, writable folder")
    tuner = Tuner(
        engine=args[EngineSettings],
        fixed=args.origins,
        replicas=args[DataParallelSettings].data_parallel_size,
        prompts=args[PromptSettings],
        load=args[LoadSettings],
        targets=args[Targets],
        trial_seconds=settings.trial_seconds,
        trial_prompts=settings.num_prompts,
        log=partial(print, flush=True),
    )
    write_file(out, run_cancellable(tuner.tune()))
    print(f"Wrote {out}. Serve with: octavo serve --config {out}")


PLAN = _PlanCommand(
    "plan",
    "[MODEL] [flags]",
    "plan a model's memory, or the replicas and cost for a request rate",
    (MemoryPlanSettings, TrafficSettings, EngineSettings, DataParallelSettings),
    run_plan,
)
TUNE = Command(
    "tune",
    "MODEL [OUT] [flags]",
    "search for the best flags for a load, and write a --config file",
    (Targets, LoadSettings, TuneSettings, PromptSettings, EngineSettings, DataParallelSettings),
    run_tune,
)

COMMANDS = (PLAN, TUNE)
