"""A tenant keeps its stored responses as its keys change, and a later tenant of the same name gets none of them."""

from contextlib import ExitStack

import pytest

from octavo.admission import usage
from octavo.server.batch_store import BatchStore
from tests.gateway.helpers import ADMIN, FakeOpenAIServer, gateway, key, tenants_file
from tests.gateway.test_rate_limiter import needs_redis, redis_at
from tests.server.helpers import serving

ASK = {"input": "Hi", "max_output_tokens": 2}


def create(front, name):
    return front.http.post("/v1/responses", json=ASK, headers=key(name)).json()["id"]


def statuses(front, name, id):
    fetched = front.http.get(f"/v1/responses/{id}", headers=key(name))
    continued = front.http.post("/v1/responses", json=ASK | {"previous_response_id": id}, headers=key(name))
    return {fetched.status_code, continued.status_code}


def give_ash(front, folder, *names):
    """With no names, ash leaves the file."""
    tenants_file(folder, elm={}, **{"ash": {"keys": [f"sk-{name}" for name in names]}} if names else {})
    assert front.http.get("/v1/models", headers=ADMIN).status_code == 200  # makes the server read it


@pytest.mark.parametrize(
    "kind", ["server", "memory", "state_dir", pytest.param("redis", marks=needs_redis), "our_ids", "their_ids"]
)
def test_responses_follow_a_tenant_but_not_a_later_one_of_its_name(tiny_llama, tmp_path, kind):
    tenants = tenants_file(tmp_path, ash={})
    with ExitStack() as stack:
        if kind == "server":
            front = stack.enter_context(serving(tiny_llama, tenants=tenants, admin_key=("root",)))
        else:
            if kind.endswith("ids"):
                replica = stack.enter_context(FakeOpenAIServer())
                replica.takes_ids = kind == "our_ids"
            else:
                shared = {"state_dir": str(tmp_path / "replica")} if kind == "state_dir" else {}
                shared |= {"redis": stack.enter_context(redis_at(tmp_path))} if kind == "redis" else {}
                replica = stack.enter_context(serving(tiny_llama, **shared))
            front = stack.enter_context(gateway(replica, tenants=tenants))
        id = create(front, "ash")
        rotation, replacement, mistake = [("ash", "new"), ("new",)], [("other",)], [(), ("other",)]
        for edits in (rotation, replacement, mistake):
            for names in edits:
                give_ash(front, tmp_path, *names)
            assert statuses(front, names[0], id) == {200}, edits
        give_ash(front, tmp_path)
        give_ash(front, tmp_path, "stranger")
        assert statuses(front, "stranger", id) == {404}
        assert front.http.delete(f"/v1/responses/{id}", headers=key("stranger")).status_code == 404
        own = create(front, "stranger")
        give_ash(front, tmp_path, "last")
        assert (statuses(front, "last", id), statuses(front, "last", own)) == ({404}, {200})


@pytest.mark.parametrize("octavo", [True, False])
def test_a_later_tenant_keeps_its_own_after_a_restart_and_on_a_gateway_that_is_new(tiny_llama, tmp_path, octavo):
    settings = {"tenants": tenants_file(tmp_path, ash={}), "state_dir": str(tmp_path / "state")}
    with serving(tiny_llama) if octavo else FakeOpenAIServer() as replica:
        with gateway(replica, **settings) as front:
            earlier = create(front, "ash")
            give_ash(front, tmp_path)
            give_ash(front, tmp_path, "stranger")
            own = create(front, "stranger")
        with gateway(replica, **settings) as front, gateway(replica, tenants=settings["tenants"]) as new:
            assert statuses(front, "stranger", earlier) == {404}
            assert statuses(front, "stranger", own) == statuses(new, "stranger", own) == {200}
            assert statuses(front, "stranger", create(new, "stranger")) == {200}


def test_a_batchs_line_finds_since_even_during_a_reload(tmp_path, monkeypatch):
    """Unlike other requests, a line does not wait for a reload."""
    with FakeOpenAIServer() as replica, gateway(replica, tenants=tenants_file(tmp_path, ash={})) as front:
        give_ash(front, tmp_path)
        give_ash(front, tmp_path, "stranger")
        tenants, note_tenants, seen = front.router.admission.tenants, BatchStore.note_tenants, []

        def look_first(*args):
            seen.append(tenants.find_owner("tenant ash", None, usage.now()).since)
            return note_tenants(*args)

        monkeypatch.setattr(BatchStore, "note_tenants", look_first)
        give_ash(front, tmp_path, "stranger", "new")
        assert seen == [tenants.find(b"sk-new").since] != [0]


def test_a_state_folder_that_cannot_be_made_is_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "home").write_text("a file where the folder should be")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    with FakeOpenAIServer() as replica, gateway(replica, tenants=tenants_file(tmp_path, ash={})) as front:
        id = create(front, "ash")
        give_ash(front, tmp_path, "ash", "new")
        assert statuses(front, "new", id) == {200}
    assert "The tenants cannot be recorded" in caplog.text


def test_replacing_all_keys_in_one_edit_is_logged(tmp_path, caplog):
    with FakeOpenAIServer() as replica, gateway(replica, tenants=tenants_file(tmp_path, ash={})) as front:
        give_ash(front, tmp_path, "ash", "new")
        give_ash(front, tmp_path, "new")
        assert "new name" not in caplog.text
        give_ash(front, tmp_path, "other")
        assert caplog.text.count("new name") == 1


def test_an_id_with_no_time_in_it_is_the_first_tenants(tmp_path):
    id = "resp_8cd2931bde91459470343aa11227985f_0123456789abcdef"  # from a gateway at commit 6790387
    with FakeOpenAIServer() as replica, gateway(replica, tenants=tenants_file(tmp_path, ash={})) as front:
        replica.responses[id] = {"id": id}
        assert statuses(front, "ash", id) == {200}
        give_ash(front, tmp_path)
        give_ash(front, tmp_path, "stranger")
        assert statuses(front, "stranger", id) == {404}
