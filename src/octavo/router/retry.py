"""Failover: tries a request on one replica after another until one of them completes it."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from octavo.admission.context import RequestContext
from octavo.core.errors import UnsuitableModelError
from octavo.protocols.errors import MODEL_NOT_ALLOWED, HttpError
from octavo.protocols.stream import interruptible, watch_for_disconnect
from octavo.router.policy import PrefixHashes
from octavo.router.proxy import (
    ProxyRequest,
    ReplicaError,
    RetryableError,
    forward,
    proxy_to_octavo,
    proxy_to_third_party,
    returned_headers,
)
from octavo.router.replicas import CONNECTION_ERRORS, Replica, describe_error
from octavo.router.router import no_replica

# Consecutive attempts that produce no token. A request that crashes replicas must not reach them all.
_MAX_ATTEMPTS = 4
_PASSTHROUGH_TIMEOUT = 120


async def run_with_failover(proxy: ProxyRequest, prefix: PrefixHashes) -> bytes:
    """Run an inference request. Returns the last bytes of the response, which the caller must still send."""
    router, ctx = proxy.router, proxy.ctx
    response_id = ctx.fields.get("previous_response_id") or None
    excluded: set[Replica] = set()
    error: Exception | None = None
    failures = 0
    while failures < _MAX_ATTEMPTS:
        eligible = [each for each in router.eligible_replicas(proxy.protocol, ctx, response_id) if each not in excluded]
        if proxy.output_sent:  # only octavo can resume a stream, and only one that octavo began
            eligible = [each for each in eligible if each.is_octavo and proxy.open_frame]
        if not (ready := await router.replica_pool.filter_ready(eligible)):
            break
        ctx.check()
        if error:
            router.failovers["resumed" if proxy.output_sent else "retried"] += 1
        holder = router.responses.replica_of(response_id)
        policy, candidates = router.replica_pool.policy, [holder] if holder in ready else ready
        replica, cached_tokens = (
            (policy.choose_for_background(candidates), 0) if ctx.background else policy.choose(candidates, prefix)
        )
        steps_before = len(proxy.step_frames)
        try:
            return await _attempt(proxy, replica, cached_tokens)
        except ReplicaError as rejection:
            if not ctx.model and rejection.code in (UnsuitableModelError.code, MODEL_NOT_ALLOWED):  # another might do
                excluded.update(each for each in eligible if each.models.keys() == replica.models.keys())
            elif not (response_id and rejection.status == 404):  # another replica might hold that response
                raise
            error = rejection
            excluded.add(replica)
        except RetryableError as failure:
            error = failure.error
            failures = 1 if proxy.output_sent and len(proxy.step_frames) > steps_before else failures + 1
            if replica.problem is None:  # an ejected one may be tried again if it recovers
                excluded.add(replica)
    ctx.check()
    if isinstance(error, ReplicaError) and error.status in (429, 503):
        error.outcome = "replicas_busy"
    raise error or no_replica()


async def _attempt(proxy: ProxyRequest, replica: Replica, cached_tokens: int) -> bytes:
    """Runs as a separate task, which is cancelled if the request is aborted or the replica stops responding."""
    ctx = proxy.ctx
    proxy.assign(replica, cached_tokens)
    task = asyncio.create_task((proxy_to_octavo if replica.is_octavo else proxy_to_third_party)(proxy, replica))
    replica.attempts.add(task)
    ctx.on_abort = task.cancel
    try:
        await asyncio.wait([task])
        if task.cancelled():
            ctx.check()
            raise ConnectionError(0, "it stopped responding")
        return task.result()
    except CONNECTION_ERRORS as error:
        replica.set_problem(f"a request to it failed ({describe_error(error)})")
        raise RetryableError(HttpError(502, "the replica failed, and no other could take over: try again")) from None
    finally:
        task.cancel()
        ctx.clear_callbacks()
        replica.attempts.discard(task)
        proxy.assign(None)
        del task  # its error's traceback leads back here, and a cycle would keep the request's body


async def forward_to_any(
    replicas: list[Replica], request: Request, ctx: RequestContext, body: bytes, *, retry_404: bool
) -> Response:
    """For a request that runs no model, such as /tokenize. Tries the replicas in the order given."""
    error: Exception | None = None
    failures = 0
    for replica in replicas:
        watcher = watch_for_disconnect(request.receive, ctx)
        try:
            with interruptible(ctx):  # cancelling closes the connection, which also stops the replica's work
                return await _forward_once(replica, request, ctx, body)
        except ReplicaError as rejection:
            if not (retry_404 and rejection.status == 404):
                raise
            error = rejection
        except RetryableError as failure:
            error = failure.error
            if (failures := failures + 1) == _MAX_ATTEMPTS:
                break
        finally:
            watcher.cancel()
    raise error or no_replica()


async def forward_to_all(replicas: list[Replica], request: Request, ctx: RequestContext, body: bytes) -> Response:
    """For a request that changes every replica, such as loading a LoRA adapter."""
    calls = (_forward_once(replica, request, ctx, body) for replica in replicas)
    results = await asyncio.gather(*calls, return_exceptions=True)
    for _ in range(2):  # refresh the model lists; a check that was already running may have missed the change
        await asyncio.wait([replica.check() for replica in replicas])
    errors = {
        replica.url: result.error if isinstance(result, RetryableError) else result
        for replica, result in zip(replicas, results, strict=True)
        if isinstance(result, BaseException)
    }
    if not errors:
        return next(result for result in results if isinstance(result, Response))
    first_error = next(iter(errors.values()))
    if len(errors) == len(replicas):
        raise first_error
    raise HttpError(502, f"this failed on {', '.join(errors)} ({first_error}) and succeeded elsewhere: send it again")


async def _forward_once(replica: Replica, request: Request, ctx: RequestContext, body: bytes) -> Response:
    async def round_trip() -> Response:
        async with await forward(replica, request, ctx, body) as response:
            return Response(await response.read(), headers=returned_headers(response))

    try:
        return await asyncio.wait_for(round_trip(), _PASSTHROUGH_TIMEOUT)
    except CONNECTION_ERRORS:
        replica.check()
        raise RetryableError(HttpError(502, "the replica did not respond: try again")) from None
