import hashlib
import io
import json
import logging
import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo import LLM, SamplingParams
from octavo.cli import main
from octavo.cli.command import UsageError
from octavo.config.settings import PULLED_MODELS
from octavo.core.errors import StartupError
from octavo.loader.hub import resolve_gguf
from octavo.loader.hub_names import HubName, choose_gguf, parse_hub_name
from octavo.lora.request import LoRARequest
from tests.cli.helpers import parse
from tests.support.heads import Eagle3

GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture
def octavo(capsys):
    def run(line, status=0):
        code = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    run.listed = lambda: [row.split()[0] for row in run("list").splitlines()[1:]]
    level = logging.getLogger("octavo").level
    yield run
    logging.getLogger("octavo").setLevel(level)


def test_models_are_pulled_listed_and_removed_one_by_one(hub, octavo):
    octavo("pull acme/tiny hf.co/acme/tiny-GGUF acme/tiny-GGUF:q8_0")
    octavo("pull acme/tiny:latest https://huggingface.co/acme/tiny-GGUF:tiny-Q8_0.gguf")
    assert hub.large() == ["model.safetensors", "tiny-Q4_0.gguf", "tiny-Q8_0.gguf"]
    assert octavo.listed() == ["acme/tiny", "acme/tiny-GGUF:Q4_0", "acme/tiny-GGUF:Q8_0"]
    octavo("rm acme/tiny-GGUF:Q4_0")
    assert octavo.listed() == ["acme/tiny", "acme/tiny-GGUF:Q8_0"]
    assert len(list(hub.cache.glob("*GGUF/blobs/*"))) == 1
    for name in ("acme/tiny-GGUF:Q4_0", "acme", "acme/other"):
        assert "`octavo list` shows" in octavo(f"rm {name}", 1)
    for name in ("../cache", "acme--tiny", str(hub.root / "acme/tiny"), "llama3.2:1b"):
        assert "is not a Hugging Face name" in octavo(f"rm {name}", 1)
    octavo("rm acme/tiny acme/tiny-GGUF:Q8_0")
    assert not list(hub.cache.glob("models--*"))


def test_a_gguf_file_stays_when_another_is_pulled_at_a_later_commit(hub, octavo):
    octavo("pull acme/tiny-GGUF:Q4_0")
    (hub.root / "acme/tiny-GGUF/README.md").write_text("new")
    octavo("pull acme/tiny-GGUF:Q8_0")
    assert octavo.listed() == ["acme/tiny-GGUF:Q4_0", "acme/tiny-GGUF:Q8_0"]


def test_safetensors_and_gguf_files_of_one_repository_are_pulled_and_removed_separately(hub, octavo):
    gguf = shutil.copy(hub.root / "acme/tiny-GGUF/tiny-Q8_0.gguf", hub.root / "acme/tiny")
    octavo("pull acme/tiny acme/tiny:Q8_0")
    with open(gguf, "ab") as file:  # which makes a new commit
        file.write(b"newer")
    octavo("pull acme/tiny:Q8_0")
    assert octavo.listed() == ["acme/tiny:Q8_0", "acme/tiny"]
    assert resolve_gguf(HubName("acme/tiny", "Q8_0"), weights=True).read_bytes().endswith(b"newer")
    octavo("rm acme/tiny")
    assert octavo.listed() == ["acme/tiny:Q8_0"] and not list(hub.cache.rglob("*.safetensors"))
    assert resolve_gguf(HubName("acme/tiny", "Q8_0"), weights=True).read_bytes().endswith(b"newer")
    assert "such as acme/tiny:Q8_0" in octavo("rm acme/tiny", 1)
    octavo("rm acme/tiny:Q8_0")
    assert not list(hub.cache.glob("models--*"))


def test_removing_safetensors_leaves_the_projector_of_a_gguf_model(hub, octavo):
    shutil.copy(hub.root / "acme/tiny-GGUF/tiny-Q8_0.gguf", hub.root / "acme/tiny")
    octavo("pull acme/tiny acme/tiny:Q8_0")
    projector = resolve_gguf(HubName("acme/tiny", "Q8_0"), weights=True).with_name("mmproj-F16.gguf")
    projector.write_bytes(b"another program downloaded this")
    octavo("rm acme/tiny")
    assert projector.exists() and not list(hub.cache.rglob("*.safetensors"))


def test_a_split_file_is_fetched_whole_and_listed_only_then(hub, octavo):
    (folder := hub.root / "acme/split/Q5_K_M").mkdir(parents=True)
    for part in (1, 2):
        (folder / f"big-Q5_K_M-0000{part}-of-00002.gguf").write_text(f"part {part}")
    octavo("pull acme/split:Q5_K_M")
    assert len(hub.large()) == 2 and octavo.listed() == ["acme/split:Q5_K_M"]
    next(hub.cache.rglob("*00002-of-00002.gguf")).unlink()
    assert octavo.listed() == []


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("F16", "m.f16"), ("BF16", "m-BF16"), ("Q4_K_XL", "m-UD-Q4_K_XL"), ("Q4_K", "m-Q4_K"), ("latest", "m-Q4_K_M")],
)
def test_a_tag_chooses_its_own_file(tag, chosen):
    stems = ("mmproj-F16", "m-BF16", "m.f16", "m-UD-Q4_K_XL", "m-Q4_K", "m-Q4_K_M", "m-IQ4_XS")
    files = [f"{stem}.gguf" for stem in stems]
    assert choose_gguf(parse_hub_name(f"hf.co/a/m:{tag}"), files) == [f"{chosen}.gguf"]
    with pytest.raises(StartupError, match="no GGUF file for Q4_XS: choose one of BF16, F16, IQ4_XS"):
        choose_gguf(HubName("a/m", "Q4_XS"), files)


def test_an_interrupted_file_is_resumed_and_a_damaged_one_is_dropped(hub, octavo):
    content = (hub.root / "acme/tiny-GGUF/tiny-Q8_0.gguf").read_bytes()
    (blobs := hub.cache / "models--acme--tiny-GGUF/blobs").mkdir(parents=True)
    partial = blobs / f"{hashlib.sha256(content).hexdigest()}.octavo.incomplete"
    partial.write_bytes(bytes(1000))
    assert "was damaged" in octavo("pull acme/tiny-GGUF:Q8_0", 1) and not partial.exists()
    partial.write_bytes(content[:2000])
    octavo("pull acme/tiny-GGUF:Q8_0")
    assert hub.downloads == [("tiny-Q8_0.gguf", 1000), ("tiny-Q8_0.gguf", 2000)]
    assert next(hub.cache.rglob("tiny-Q8_0.gguf")).read_bytes() == content


def test_memory_and_disk_are_checked_before_the_weights_are_fetched(hub, octavo):
    hub.sizes["tiny-Q8_0.gguf"] = 10**18
    assert "of memory" in octavo("pull acme/tiny-GGUF:Q8_0", 1)
    assert "GB of disk" in octavo("pull acme/tiny-GGUF:Q8_0 --force", 1)
    assert not hub.large()


def test_a_model_that_fits_only_at_4_bits_gets_the_command(hub, octavo, monkeypatch, caplog):
    path = hub.root / "acme/tiny/config.json"
    larger = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 20}  # a billion weights
    path.write_text(json.dumps(json.loads(path.read_text()) | larger))
    monkeypatch.setattr("octavo.core.platform.usable_memory", lambda: 1_250_000_000)
    assert "`octavo run acme/tiny --quantization int4`" in octavo("run acme/tiny Hi --device cpu", 1)
    assert not hub.large()
    with pytest.raises(StartupError, match="`octavo serve acme/tiny --quantization int4`"):
        LLM("acme/tiny", load_format="dummy", device="cpu")
    monkeypatch.setattr("octavo.core.platform.usable_memory", lambda: 500_000_000)
    assert "choose a smaller model" in octavo("run acme/tiny Hi --device cpu", 1)


def test_run_fetches_a_model_and_answers_as_the_library_does(hub, octavo, monkeypatch):
    flags = """--max-tokens 8 --threads 1 --device cpu --override-generation-config '{"temperature": 0}'"""
    answer = octavo(f"run hf.co/acme/tiny-GGUF:Q8_0 '[Hello]' {flags}")
    llm = LLM(str(hub.root / "acme/tiny-GGUF/tiny-Q8_0.gguf"), threads=1, device="cpu")
    assert answer == llm.chat([{"role": "user", "content": "[Hello]"}], GREEDY)[0].outputs[0].text + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("[Hello]\n"))
    assert octavo(f"run acme/tiny-GGUF:Q8_0 {flags}") == answer
    assert hub.large() == ["tiny-Q8_0.gguf"]
    assert "there is no folder" in octavo("run ./absent Hello", 1)


def test_removing_a_model_removes_its_packed_weights(octavo):
    LLM("acme/tiny", threads=1, device="cpu")
    assert "acme/tiny" in octavo("cache list")
    octavo("rm acme/tiny")
    assert "acme/tiny" not in octavo("cache list")


def write_adapter(folder):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.o_proj"
    halves = {f"{module}.lora_A.weight": (4, 128), f"{module}.lora_B.weight": (128, 4)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in halves.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


def test_an_adapter_is_fetched_once_by_its_hub_name(hub, octavo, tiny_llama):
    write_adapter(folder := hub.root / "acme/tone")
    llm = LLM(str(tiny_llama), enable_lora=True, threads=1, device="cpu")
    adapters = [LoRARequest("a", 1, "acme/tone"), LoRARequest("b", 2, "acme/tone"), LoRARequest("c", 3, str(folder))]
    results = llm.generate(["Hello"] * 4, GREEDY, lora_request=[*adapters, None])
    *adapted, plain = (tuple(result.outputs[0].token_ids) for result in results)
    assert len(set(adapted)) == 1 and plain not in adapted
    assert hub.large() == ["adapter_model.safetensors"] and "adapter" in octavo("list")


def test_serve_needs_no_model_unless_one_seems_to_be_forgotten(octavo):
    engine, server = parse("--api-key a --api-key b")
    assert (engine.model, server.api_key) == (PULLED_MODELS, ("a", "b"))
    for line in ("--api-key secret acme/tiny", "--served-model-name chat", "-tp 2", "''"):
        with pytest.raises(UsageError, match="no model was given"):
            parse(line)
    octavo("pull acme/tiny")
    assert "acme/tiny would be served" in octavo("serve --dry-run --device cpu")


def test_an_eagle3_head_is_pulled_without_a_tokenizer_and_used_from_the_cache(hub, octavo, tiny_llama):
    Eagle3(hub.root / "acme/head", tiny_llama, eagle_aux_hidden_state_layer_ids=[0, 1])
    line = """serve acme/tiny --dry-run --speculative-config '{"method": "eagle3", "model": "acme/head"}'"""
    octavo("pull acme/tiny")
    assert "Drafts come from acme/head" in octavo(line) and hub.large() == ["model.safetensors"]
    octavo("pull acme/head")
    assert "eagle3" in octavo("list")
    hub.downloads.clear()
    assert "not downloaded" not in octavo(line) and not hub.downloads
