"""EIP 0.3's controlled mode, through the published client and a13n-harness."""

import asyncio
import json
import os
import re
import uuid
from pathlib import Path

import a13n_envd_client as client
import pytest
from a13n_envd_client.eip import v1 as eip
from a13n_harness.environment import commands
from a13n_harness.environment.retention import EnvironmentOutputPolicy
from a13n_harness.providers.environment.local_envd import configuration, provider, runtime
from conftest import BUILT, sh
from rig import BEARER, CURL
from test_secrets import SENTINEL

ECHO = f"{CURL} {BEARER} https://api.test/echo"


def shell(script):
    command = eip.ShellCommand(kind="shell", profile_id="default", script=script)
    context = eip.EIPCallContext(operation_id=uuid.uuid4().hex)
    return {"context": context, "request": eip.CommandRequest(command=command)}


@pytest.mark.parametrize("is_restricted", [False, True], ids=["open", "restricted"])
def test_a_session_is_opened_and_updated(world, tmp_path, is_restricted):
    keys = {"full_control": True, "egress": {"mode": "controlled", "ca_file": str(world.ca)}}
    if is_restricted:
        grant = {"path": os.getcwd(), "access": "read_write"}
        keys["sandbox"] = {"mode": "restricted", "grants": [grant]}
    variables = {"PATH": "/usr/bin:/bin", "A13N_ENVD_CONFIG_JSON": json.dumps(keys)}
    variables["A13N_ENVD_RUNTIME_DIR"] = str(tmp_path / "runtime")

    def secret(value):
        return [{"env": "API_KEY", "value": value, "inject_hosts": ["api.test"]}]

    def checked(model, **fields):
        return model.model_validate_json(json.dumps(fields))

    def allow(*hosts):
        return {"mode": "allowlist", "hosts": hosts}

    async def work(session):
        async def run_in(script):
            ran = await session.client.shell_exec(eip.ShellExecParams(**shell(script)))
            pages = session.open_output(ran.output.stdout.reference)
            return b"".join([page async for page in pages]).decode()

        async def update(revision, **changes):
            params = checked(eip.EgressUpdateParams, expected_revision=revision, **changes)
            assert (await session.client.egress_update(params)).egress.revision == revision + 1

        assert await run_in(f"{ECHO}; {CURL} other.test/open 11.0.0.2/open") == ""
        hosts = allow("api.test", "other.test", "private.test", "11.0.0.2")
        await update(1, destinations=hosts, set_secrets=secret(world.secret))
        sentinel = session.descriptor.egress.secrets[0].sentinel
        assert await run_in(ECHO) == f"Bearer {sentinel} over 2.0"
        assert await run_in(f"{CURL} other.test/open 11.0.0.2/open private.test/open") == "openopen"

        # A connection that is open ends with its permission.
        hold = f"{CURL} -N --http0.9 other.test:2222 > held; echo $? > ended"
        await session.client.process_start(eip.ProcessStartParams(**shell(hold)))
        await run_in("until grep -qs hello held; do sleep 0.01; done")
        await update(2, destinations=allow("api.test"), remove_secrets=["API_KEY"])
        assert await run_in("until [ -s ended ]; do sleep 0.01; done; cat ended") == "56\n"
        world.seen()
        await run_in(f"API_KEY={sentinel}; {ECHO}")
        assert world.secret not in str(world.seen())

    async def run():
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            BUILT / "envd", "--device-id", "one", env=variables, stdin=pipe, stdout=pipe
        )
        transport = client.StdioTransport.from_process(process)
        policy = checked(eip.EgressPolicy, destinations=allow("api.test"), secrets=secret("wrong"))
        async with (
            asyncio.timeout(120),
            await client.EIPDeviceConnection.initialize(
                transport, expected_device_id=None
            ) as device,
            await device.open_session(egress=policy) as session,
        ):
            await work(session)
        await process.wait()

    asyncio.run(run())


def test_the_harness_launches_it_and_gives_a_secret(world, tmp_path, request):
    (tmp_path / "a13n-envd-0.5.1").symlink_to(BUILT / "envd")
    # It gives the daemon no variable, so the servers' authority must be one of this namespace's.
    sh(f"mount --bind {world.ca} /etc/ssl/certs/ca-certificates.crt")
    request.addfinalizer(lambda: sh("umount /etc/ssl/certs/ca-certificates.crt"))
    source = {"kind": "environment", "name": "API_KEY"}
    secret = {"env": "API_KEY", "source": source, "inject_hosts": ["api.test"]}
    target = {"egress": {"destinations": {"mode": "public"}, "secrets": [secret]}}
    script = commands.ShellCommand(profile_id="default", script=f"{ECHO}; env")
    output = EnvironmentOutputPolicy(
        max_inline_bytes=65536, max_output_bytes=65536, overflow="fail"
    )

    async def run():
        launcher = runtime.LocalEnvdProviderRuntime(
            executable=tmp_path / "a13n-envd-0.5.1",
            allocate_private_runtime=runtime.TemporaryLocalEnvdRuntimeAllocator(),
            configuration=configuration.LocalEnvdLaunchConfiguration(
                default_working_directory=Path.cwd(),
                full_control=True,
                egress={"mode": "controlled"},
            ),
        )
        async with (
            asyncio.timeout(120),
            launcher,
            await provider.LOCAL_ENVD.execution_connector(
                target, runtime=launcher
            ).open() as execution,
        ):
            ran = await execution.operations.shell.exec(
                commands.CommandRequest(command=script, output_policy=output)
            )
            return ran.output.stdout.inline.decode()

    printed = asyncio.run(run())
    assert re.match(f"Bearer {SENTINEL} over 2.0", printed) and world.secret not in printed
