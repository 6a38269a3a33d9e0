"""The Python side of sdk.rs: sdk.py FUNCTION TARGET REPOSITORY REVISION.

TARGET is the origin of a direct target, or the name of a hosted one. The agent does as its task says.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable
from dataclasses import replace

import zeroshot

FUNCTION, TARGET, REPOSITORY, REVISION = sys.argv[1:]
RUNTIME = zeroshot.UniformRuntime(harness="claude", provider="anthropic", model="scripted")
IS_HOSTED = "://" not in TARGET


async def error_of(call: Awaitable[object]) -> zeroshot.ZeroshotError:
    try:
        result = await call
    except zeroshot.ZeroshotError as error:
        return error
    raise AssertionError(f"expected an error, got {result}")


async def wait_until_running(run: zeroshot.Run) -> zeroshot.RunStatus:
    while not (status := await run.status()).active_executions:
        assert status.result is None, status
        await asyncio.sleep(0.05)
    return status


async def read_log(client: zeroshot.Client) -> None:
    result = await client.run("Chat", title="From Python")
    assert result.succeeded, result
    run = client.get_run(result.run_id)

    status = await run.status()
    assert (status.title, status.phase, status.size, status.result) == ("From Python", "finished", "medium", result)
    assert status.source and status.source.revision == REVISION, status

    log = [event async for event in run.logs()]
    [warning] = [event for event in log if event.message.startswith("Warning: ")]
    assert "for a correction" in warning.message and warning.level == "info", warning
    assert [event async for event in run.logs(after=warning.cursor)] == log[log.index(warning) + 1 :]
    of_worker = [event async for event in run.logs(execution=warning.execution)]
    assert of_worker == [event for event in log if event.execution == warning.execution]

    statuses = [status async for status in run.watch()]
    assert statuses[-1].result == result
    assert [status async for status in run.watch(after=statuses[0].cursor)] == statuses[1:]


async def follow_queue(client: zeroshot.Client) -> None:
    live = await client.submit("Hang")
    assert (await wait_until_running(live)).active_executions[0].node == "worker"
    queued = await client.submit("Work")
    stopped = await client.submit("Work")

    async def phases() -> list[str]:
        return [status.phase async for status in queued.watch()]

    async def messages() -> list[str]:
        return [event.message async for event in queued.logs()]

    followers = asyncio.gather(phases(), messages(), queued.wait())
    assert (await queued.status()).phase == "admitted"
    assert [run.phase for run in await client.list_runs()] == ["running", "admitted", "admitted"]
    assert isinstance(await error_of(queued.wait(wait_timeout=0.1)), zeroshot.RunWaitTimeout)
    for run in (stopped, live):
        assert (await run.force_stop()).failure == "force_stopped"

    watched, logged, result = await followers
    assert watched[-1] == "finished" and result.succeeded, (watched, result)
    assert any("Waiting for a free slot" in message for message in logged), logged
    assert [run.force_stop_requested for run in await client.list_runs()] == [True, False, True]


async def read_failure(client: zeroshot.Client) -> None:
    run = await client.submit("Fail", preset=zeroshot.Preset("software-change", delivery="none"))
    watched = [status async for status in run.watch()][-1].result

    for result in (watched, await run.wait()):
        assert result and result.failure == "worker_failed" and result.context, result
        assert result.context.primary and "Out of credit" in result.context.primary.message
        assert result.context.recorded[0].execution.node == "worker"
    assert "error" in {event.level async for event in run.logs()}


async def submit_exact(client: zeroshot.Client) -> None:
    assert "single-worker" in await client.list_presets()
    nodes = {"worker": {"kind": "agent", "model": "scripted"}}
    request = zeroshot.RunRequest(
        title="Exact",
        graph=await client.get_preset("single-worker"),
        initial_input={"task": "Work"},
        runtime=zeroshot.RuntimePlan({"harness": "codex", "provider": "openai", "size": "small", "nodes": nodes}),
        repository=REPOSITORY,
        branch="main",
        revision=REVISION,
        submission_key="once",
    )

    result = await client.run(request)

    assert result.succeeded, result
    assert (await client.submit(request)).id == result.run_id
    assert result.run_id in str(await error_of(client.submit(replace(request, title="Another"))))
    [listed] = await client.list_runs()
    assert listed.size == "small" and listed.source.remote.url == REPOSITORY, listed


async def get_errors(client: zeroshot.Client) -> None:
    unknown = client.get_run("019b7a00-0000-7000-8000-000000000001")
    for call in (unknown.status, unknown.wait, unknown.force_stop):
        error = await error_of(call())
        assert isinstance(error, zeroshot.RunNotFoundError), repr(error)

    without_key = replace(RUNTIME, provider="openrouter")
    assert "openrouter" in str(await error_of(client.submit("Work", runtime=without_key)))

    if IS_HOSTED:
        error = await error_of(client.get_plan(unknown.id).status())
        assert isinstance(error, zeroshot.TargetError) and "plan" in str(error), repr(error)


async def main() -> None:
    os.environ["ANTHROPIC_API_KEY"] = "sk-made-up-anthropic-0123456789"
    target = zeroshot.HostedTarget(TARGET) if IS_HOSTED else zeroshot.DirectTarget(TARGET)
    async with zeroshot.Client(target=target, runtime=RUNTIME, preset=zeroshot.Preset("single-worker")) as client:
        await globals()[FUNCTION](client)


asyncio.run(main())
