"""Images on the fake executor: what is encoded when, and the positions that M-RoPE gets."""

from dataclasses import replace

import numpy as np
import pytest

from octavo.core.errors import DeviceMemoryError
from tests.engine.fake import expected, fail_once, image, outcome, request, start


def test_an_image_is_encoded_once_for_each_namespace():
    engine, _ = start(media=True)
    first, moved = request("a", 60, 4, media=(image(5, 40),)), request("b", 70, 4, media=(image(21, 40),))
    other_tenant = replace(first, id="c", cache_namespace="other")
    for each, encoded in ((first, 1), (moved, 1), (other_tenant, 2)):
        assert outcome(engine.run([each])[each.id]) == expected(each)
        assert engine.executor.encoder.encoded == encoded


def test_images_of_one_size_share_only_the_prefix_before_them():
    engine, _ = start(media=True)
    first = request("a", 100, 8, media=(image(40, 30, seed=1),))
    second = replace(first, id="b", media=(image(40, 30, seed=2),))
    engine.run([first])
    events = engine.run([second])["b"]
    assert events[0].cached_tokens == 32
    assert outcome(events) == expected(second) != expected(first)


def test_streams_stay_steady_while_an_image_is_encoded():
    engine, fake = start({"speculation": False}, media=True)
    engine.executor.encoder.parts = 500
    engine.add(request("stream", 8, 200))
    engine.step()
    began = fake.now
    events = engine.run([request("image", 60, 1, media=(image(5, 40),))])
    assert events["image"][0].token_ids
    assert max(gap for stats in engine.stats for gap in stats.inter_token_latencies) < 0.05
    [waited] = [wait for stats in engine.stats[1:] for wait in stats.first_token_latencies]
    assert waited < 1.5 * 500 * engine.executor.encoder.seconds < fake.now - began


def test_an_aborted_request_stops_its_encoding():
    engine, _ = start(media=True)
    engine.executor.encoder.parts = 500
    engine.add(request("a", 60, 1, media=(image(0, 40),)))
    engine.step()
    engine.abort("a")
    engine.run([request("b", 20, 50)])
    assert engine.executor.encoder.encoded == 0


@pytest.mark.parametrize("error", [DeviceMemoryError, MemoryError, ValueError])
def test_an_encoder_that_fails_on_an_image_fails_only_its_request(error):
    engine, fake = start(media=True)
    fail_once(fake, "encode", error("injected"))
    failing, other = request("a", 50, 4, media=(image(5, 40),)), request("b", 70, 4, media=(image(5, 40, seed=1),))
    events = engine.run([failing, other])
    assert "injected" in events["a"][-1].finish.error
    assert outcome(events["b"]) == expected(other)


def test_a_device_that_fails_in_the_encoder_stops_the_engine():
    engine, fake = start(media=True)
    fail_once(fake, "encode", RuntimeError("injected"))
    engine.run([request("a", 50, 4, media=(image(0, 40),))])
    assert "injected" in engine.failure


def test_position_ids_follow_each_grid_across_chunks_and_decoding():
    engine, fake = start({"speculation": False}, media=True, rows=5)
    engine.run([request("a", 14, 3, media=(image(2, 6, grid=(2, 3)), image(9, 4, grid=(4, 1))))])
    ids = np.concatenate(
        [
            plan.positions()[:, None].repeat(3, 1) if plan.position_ids is None else plan.position_ids
            for plan in fake.plans
        ]
    )
    assert ids.T.tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 6, 6, 10, 11, 12],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 9, 10, 11, 12],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 6, 6, 10, 11, 12],
    ]


def test_a_repeated_image_of_many_tiles_is_prefilled_at_once():
    engine, fake = start({"enable_prefix_caching": False}, media=True)
    tiled = request("a", 100, 1, media=tuple(image(2 + 10 * at, 8, seed=at) for at in range(9)))
    engine.run([tiled])
    fake.plans.clear()
    assert outcome(engine.run([replace(tiled, id="b")])["b"]) == expected(tiled)
    assert len(fake.plans) <= 2


def test_a_background_image_does_not_slow_other_streams():
    def seconds(*others):
        engine, _ = start({"speculation": False}, media=True)
        engine.executor.encoder.parts = 500
        events = engine.run([request("stream", 8, 100), *others])
        assert all(outcome(events[each.id]) == expected(each) for each in others)
        return sum(gap for stats in engine.stats for gap in stats.inter_token_latencies)

    assert seconds(request("line", 60, 2, media=(image(5, 40),), background=True)) < 1.1 * seconds()


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_background_image_is_encoded_while_another_request_runs(overlaps):
    engine, _ = start({"speculation": False}, media=True, overlaps=overlaps)
    engine.executor.encoder.parts = 20
    engine.add(request("stream", 8, 400))
    engine.add(request("line", 60, 2, media=(image(5, 40),), background=True))
    while not engine.executor.encoder.encoded:
        assert not any(event.finish for event in engine.step())


def test_an_image_does_not_wait_for_a_background_one():
    engine, _ = start({"speculation": False}, media=True)
    engine.executor.encoder.parts = 500
    engine.add(request("line", 60, 2, media=(image(5, 40),), background=True))
    engine.step()
    engine.add(request("urgent", 60, 1, media=(image(5, 40, seed=1),)))
    while not any(event.finish and event.request_id == "urgent" for event in engine.step()):
        pass
    assert engine.executor.encoder.encoded == 1


def test_encoding_does_not_count_as_the_time_of_an_overlapped_step():
    engine, _ = start({"speculation": False}, media=True, overlaps=True)
    engine.executor.encoder.parts = 2000
    engine.add(request("stream", 8, 400))
    engine.step()
    engine.run([request("image", 60, 1, media=(image(5, 40),))])
    assert max(gap for stats in engine.stats for gap in stats.inter_token_latencies) < 0.06
