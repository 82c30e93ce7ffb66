"""Draft heads on the NVIDIA backend."""

import pytest

from octavo.core.request import Request
from tests.engine import scenarios
from tests.engine.fake import prompt
from tests.engine.test_draft_heads import always_draft, errors_against, record_drafts, start  # noqa: F401
from tests.support import write_model
from tests.support.heads import MTP, Eagle3

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # rows of padding hold anything


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_head_has_the_logits_of_the_reference(method, tmp_path, monkeypatch):
    monkeypatch.setattr("octavo.engine.drafter.probe", lambda executor, clock: scenarios.FreeRows())
    if method == "mtp":
        head = MTP(tmp_path, "qwen3.5")
    else:
        target = write_model(tmp_path / "target", dtype="float32")
        head = Eagle3(tmp_path / "head", target, draft_vocab_size=200, eagle_aux_hidden_state_layer_ids=[0, 1])
    limits = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 8}
    engine = start(head.folder, speculative_config=head.speculative_config, device="cuda", dtype="float32", **limits)
    records = record_drafts(engine, monkeypatch)
    scenarios.run(engine, [Request("a", prompt(18), 9)])
    assert errors_against(head, records).max() < 2e-3
