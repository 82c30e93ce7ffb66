"""A model's files are read, or refused with a message.

Some inputs are a file's own bytes. Others describe sound files in JSON, which gets past the container to its content.
"""

import json
import math
from contextlib import contextmanager, suppress
from dataclasses import replace

import gguf
import numpy as np
from PIL import Image

from octavo.backends.cpu import weight_cache
from octavo.config.settings import EngineSettings
from octavo.core.errors import StartupError
from octavo.distributed.loading import prepare_program
from octavo.kv.tiers import DiskTier, TierEntry
from octavo.loader import open_checkpoint
from octavo.loader.config import read_config
from octavo.loader.files import read_json
from octavo.loader.lora import read_adapter
from octavo.models import build_program, families
from octavo.models.config_dict import ConfigDict
from octavo.models.draft_heads import eagle3_program, parse_eagle3
from octavo.models.layers import embedding_table
from tests.fuzz import samples
from tests.fuzz.target import Target, Unsuitable, encoded, saved

_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I8": 1, "U8": 1, "F8_E4M3": 1}
_MOST_BYTES = 1 << 17
_ARENA = np.arange(64, dtype=np.uint8)


@contextmanager
def _describing():
    try:
        yield
    except Exception as error:
        raise Unsuitable from error


def _header(tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = _BYTES[dtype] * math.prod(map(int, shape))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    return json.dumps(header).encode()


def _write_safetensors(header, path, fill=b"\0"):
    saved(len(header).to_bytes(8, "little") + header + fill * _MOST_BYTES, path)


def _load(model):
    """All that a backend asks of a checkpoint."""
    checkpoint = open_checkpoint(settings := EngineSettings(model=str(model)))
    with suppress(StartupError):  # the weights here are zeros, and the readers are to be tried all the same
        checkpoint.check_files()
    for weight in prepare_program(replace(checkpoint, check_files=lambda: None), settings)[0].weights:
        assert checkpoint.weights.read(weight.name, weight.shape).to_float32().shape == weight.shape
        if checkpoint.weights.quant_format(weight.name):
            checkpoint.weights.read_quantized(weight.name)


def _config(content, folder):
    return read_config(saved(json.dumps(content).encode(), folder / "config.json").parent)


def read_model_config(data, folder):
    config = read_config(saved(data, folder / "config.json").parent)
    if len(config.layers) <= 8:
        build_program(config)
        families()[config.family].weights_mapper(config)


def read_processor(data, folder):
    """A model that starts with its processor's config can also resize an image."""
    with _describing():
        described = json.loads(data)
        saved(json.dumps(described["processor"]).encode(), folder / "preprocessor_config.json")
        content = described["config"]
    config = _config(content, folder)
    if not config.encoder:
        raise StartupError(config.text_only_reason)
    assert config.encoder.process(Image.new("RGB", (30, 10)))


def read_eagle3(data, folder):
    config = parse_eagle3(ConfigDict(read_json(saved(data, folder / "config.json"))), None)
    eagle3_program(config, len(config.target_layers) or 3, embedding_table(config), None)


def read_safetensors(data, folder):
    """An input that begins like JSON is a header, and any other a whole file."""
    _config(samples.LLAMA, folder)
    (_write_safetensors if data.startswith(b"{") else saved)(data, folder / "model.safetensors")
    _load(folder)


def _write_described(data, config_path, weights_path, fill=b"\0"):
    with _describing():
        described = json.loads(data)
        saved(json.dumps(described["config"]).encode(), config_path)
        _write_safetensors(_header(described["tensors"]), weights_path, fill)


def read_quantized(data, folder):
    _write_described(data, folder / "config.json", folder / "model.safetensors")
    _load(folder)


def read_lora(data, folder):
    _write_described(data, folder / "adapter_config.json", folder / "adapter_model.safetensors", b"\1")
    lora_targets = {name: tuple(shape) for name, (_, shape) in samples.TENSORS.items() if "_proj" in name}
    adapter = read_adapter("adapter", str(folder), _config(samples.LLAMA, folder), lora_targets, 16)
    for name, (down, up) in adapter.matrices.items():
        assert (up @ down).shape == lora_targets[name]


def _write_gguf(described, path):
    writer = gguf.GGUFWriter(path, "llama")
    try:
        for key, value in described["metadata"].items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (kind, shape) in described["tensors"].items():
            assert all(0 <= size <= 256 for size in shape) and math.prod(shape) <= _MOST_BYTES
            kind, values = gguf.GGMLQuantizationType[kind], np.full(shape, "rope" in name, np.float32)
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        path.unlink(missing_ok=True)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    return path


def read_gguf_content(data, folder):
    with _describing():
        path = _write_gguf(json.loads(data), folder / "model.gguf")
    _load(path)


def read_gguf(data, folder):
    _load(saved(data + bytes(_MOST_BYTES // 4), folder / "model.gguf"))


def _gguf_headers(folder):
    paths = (_write_gguf(each, folder / "model.gguf") for each in samples.GGUFS)
    return [path.read_bytes()[: gguf.GGUFReader(path).tensors[1].data_offset] for path in paths]


def read_cache_entry(data, folder):
    """Whatever has become of an entry, it never gives other weights."""
    path, memory = saved(data, folder / "entry.packed"), np.zeros_like(_ARENA)
    (listed,) = weight_cache.list_entries(folder)
    if not weight_cache.read_entry(path, memory, 1):
        raise Unsuitable
    assert listed.usable and np.array_equal(memory, _ARENA)


def _cache_entries(folder):
    weight_cache.write_entry(path := folder / "entry.packed", _ARENA, 1, "some/model\nint8 weights, avx2", 1000)
    return [path.read_bytes()]


def _disk_tier(folder):
    (tier := DiskTier(folder, 1 << 20, "model")).put([TierEntry(b"key", _ARENA, 0)])
    return tier, next(tier.folder.glob("*.kv"))


def read_kv_entry(data, folder):
    """Whatever has become of an entry or of the folder's count of bytes, a read never gives other values."""
    tier, path = _disk_tier(folder)
    for each in (path, tier.folder / "usage"):
        saved(data, each)
    found = tier.get(b"key", len(_ARENA))
    tier.put([TierEntry(b"key", _ARENA, 0)])
    assert np.array_equal(tier.get(b"key", len(_ARENA)), _ARENA)
    if found is None:
        raise Unsuitable
    assert np.array_equal(found, _ARENA)


TARGETS = {
    "config.json": Target(read_model_config, encoded(*samples.CONFIGS)),
    "processor": Target(read_processor, encoded(*samples.IMAGE_MODELS)),
    "eagle3": Target(read_eagle3, encoded(*samples.EAGLE3)),
    "safetensors": Target(read_safetensors, lambda folder: [_header(samples.TENSORS)]),
    "quantized": Target(read_quantized, encoded(*samples.QUANTIZED)),
    "lora": Target(read_lora, encoded(samples.ADAPTER)),
    "gguf": Target(read_gguf, _gguf_headers),
    "gguf-content": Target(read_gguf_content, encoded(*samples.GGUFS)),
    "weight-cache": Target(read_cache_entry, _cache_entries),
    "kv-cache": Target(read_kv_entry, lambda folder: [_disk_tier(folder)[1].read_bytes()]),
}
