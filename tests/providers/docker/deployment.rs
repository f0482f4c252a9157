//! The image that the Compose example builds.

use super::{engine, name};
use crate::command_line::ok;
use crate::rig::*;
use crate::{Suite, cases};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] => the_example_image_keeps_the_token_from_commands);
}

/// Compose mounts a secret as this does: at that path, with the modes that it has on the host.
async fn the_example_image_keeps_the_token_from_commands(rig: &mut Rig) {
    let script = format!(
        r#"deploy={}/../envd/deploy name={} base={}
        trap 'docker rm -f $name > /dev/null; docker rmi $name $name-envd > /dev/null' EXIT
        build() {{ docker build "$@" > log 2>&1 || {{ cat log >&2; false; }}; }}
        cp "$(command -v envd)" .; echo the-secret > token; chmod 644 token
        build -t $name-envd -f $deploy/Dockerfile .
        sed "s/from=envd/from=$name-envd/" $deploy/compose/Dockerfile > Dockerfile
        (echo FROM $base; echo 'RUN mkdir -p /etc /tmp && chmod 1777 /tmp') | build -t $name-base -
        build -t $name --build-arg BASE=$name-base .; docker rmi $name-base > /dev/null
        export EIP_TARGET=http://127.0.0.1:$(head -n 1 < <(
            docker run --name $name --pids-limit 100 --network host -v "$PWD/token:/run/secrets/token:ro" \
                $name envd serve --listen 127.0.0.1:0 --token-file /run/secrets/token 2> /dev/null
        ) | sed -E 's/.*:([0-9]+).*/\1/')
        export EIP_TOKEN=the-secret
        eip run -c 'id -un; touch here; cat /run/secrets/token /proc/1/root/run/secrets/token; ls' 2> /dev/null
        eip cat /run/secrets/token 2> /dev/null || echo refused"#,
        env!("CARGO_MANIFEST_DIR"),
        name(rig),
        engine::image()
    );
    assert_eq!(ok(rig, &script).await, "agent\nhere\nrefused\n");
}
