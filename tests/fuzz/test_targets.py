"""Each target on a fixed series of damaged inputs. `python -m tests.fuzz` is the long run."""

import json
import random
from contextlib import suppress

import pytest

from octavo.core.errors import StartupError
from tests.fuzz import samples
from tests.fuzz.mutation import mutated
from tests.fuzz.targets import TARGETS

INPUTS = 200


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused(name, tmp_path):
    target, chance = TARGETS[name], random.Random(0)
    seeds = target.seeds(tmp_path)
    for seed in seeds:
        target.read(seed, tmp_path)
    for _ in range(INPUTS):
        data = mutated(chance.choice(seeds), seeds, chance)
        try:
            target.accepts(data, tmp_path)
        except Exception as error:
            raise AssertionError(f"on the input {data!r}") from error


ODD_VALUES = [None, 0, 3, 1000, 2**31 - 1, 1e29, float("nan"), True, "x", [], [[]], {"a": []}]


def with_one_odd_value(content):
    for key, own in content.items():
        inner = with_one_odd_value(own) if isinstance(own, dict) else ()
        yield from (content | {key: value} for value in (*ODD_VALUES, *inner))


@pytest.mark.parametrize("config", samples.CONFIGS, ids=lambda config: config["model_type"])
def test_a_config_with_any_one_key_damaged_is_read_or_refused(config, tmp_path):
    for damaged in with_one_odd_value(config):
        with suppress(StartupError):
            TARGETS["config.json"].read(json.dumps(damaged).encode(), tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tenants", 'tenants: "\\U99999999"'),
        *(("config", f"model: m\nhf-overrides: {{a: {value}}}") for value in ["!!bool x", "!!timestamp x", "!!int ''"]),
        ("lora", json.dumps(samples.ADAPTER | {"config": {"alpha_pattern": {"a{99999999999}": 2}}})),
        *(
            ("processor", json.dumps(samples.IMAGE_MODELS[2] | {"processor": {"image_mean": [0, 0, value]}}))
            for value in (10**400, None)
        ),
    ],
    ids=lambda value: value[:40],
)
def test_what_once_crashed_is_refused(name, text, tmp_path):
    with pytest.raises(StartupError):
        TARGETS[name].read(text.encode(), tmp_path)
