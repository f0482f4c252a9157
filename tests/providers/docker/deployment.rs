//! The recipes in `envd/deploy` that run in a container.

use super::{engine, name};
use crate::command_line::ok;
use crate::rig::*;
use crate::{Suite, cases};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] =>
        the_example_image_keeps_the_token_from_commands,
        with_a_read_only_root_it_is_pid_1_and_stops_in_good_order,
        the_units_lines_start_a_daemon_that_survives_a_reload,
    );
    let can_run = std::path::Path::new("/usr/sbin/nginx").exists() && compose().is_some();
    let name = "the_hubs_example_loses_and_repeats_no_command";
    suite.add(name, Kind::Docker, can_run, the_hubs_example_loses_and_repeats_no_command);
}

/// Runs `script` once the Compose example's image has been built as `$name`. Its container may have that name.
async fn with_image(rig: &Rig, script: &str) -> String {
    let script = format!(
        r#"deploy={}/../envd/deploy name={} base={}
        trap 'docker rm -f $name > /dev/null 2>&1 || true; docker rmi $name $name-envd > /dev/null' EXIT
        build() {{ docker build --no-cache --label "of=$name" "$@" > log 2>&1 || {{ cat log >&2; false; }}; }}
        cp "$(command -v envd)" .; echo the-secret > token; chmod 644 token
        build -t $name-envd -f $deploy/Dockerfile .
        sed "s/from=envd/from=$name-envd/" $deploy/compose/Dockerfile > Dockerfile
        (echo FROM $base; echo "RUN mkdir -p /etc /tmp && chmod 1777 /tmp # $name") | build -t $name-base -
        build -t $name --build-arg BASE=$name-base .; docker rmi $name-base > /dev/null
        export EIP_TOKEN=the-secret
        {script}"#,
        env!("CARGO_MANIFEST_DIR"),
        name(rig),
        engine::image()
    );
    ok(rig, &script).await
}

/// Compose mounts a secret as this does: at that path, with the modes that it has on the host.
async fn the_example_image_keeps_the_token_from_commands(rig: &mut Rig) {
    let script = r#"export EIP_TARGET=http://127.0.0.1:$(head -n 1 < <(
            docker run --name $name --pids-limit 100 --network host -v "$PWD/token:/run/secrets/token:ro" \
                $name envd serve --listen 127.0.0.1:0 --token-file /run/secrets/token 2> /dev/null
        ) | sed -E 's/.*:([0-9]+).*/\1/')
        eip run -c 'id -un; touch here; cat /run/secrets/token /proc/1/root/run/secrets/token; ls' 2> /dev/null
        eip cat /run/secrets/token 2> /dev/null || echo refused"#;
    assert_eq!(with_image(rig, script).await, "agent\nhere\nrefused\n");
}

async fn with_a_read_only_root_it_is_pid_1_and_stops_in_good_order(rig: &mut Rig) {
    let script = r#"(docker run --rm --read-only --pids-limit 100 $name envd serve 2>&1 || true) | grep -c Read-only
        $deploy/read-only.sh $name $name $(sha256sum token | cut -c1-64) 0 > /dev/null
        grep -q Listening < <(docker logs -f $name 2>&1)
        export EIP_TARGET=http://$(docker port $name 7447)
        docker exec $name envd health
        eip info | grep 'own limits' | sed 's/ ([^)]*)//g'
        exec 3< <(eip run -c 'trap "echo trapped; exit" TERM; cat /proc/1/comm; sleep 600 & wait' 2>&1)
        read -r first <&3; echo $first
        docker stop $name > /dev/null; cat <&3; docker wait $name"#;
    let limits = "own limits   1 processors, 1.00 GiB of memory, 512 processes";
    let told = "eip: the command was given up by the daemon: the daemon was stopped";
    assert_eq!(with_image(rig, script).await, format!("3\n{limits}\nenvd\ntrapped\n{told}\n0\n"));
}

/// This stands in for systemd: it makes the unit's folders, sets its variables, and runs its lines.
async fn the_units_lines_start_a_daemon_that_survives_a_reload(rig: &mut Rig) {
    let script = r#"sed -z 's/\\\n//g' $deploy/envd.service | sed -nE '
            s|%S|/var/lib|; s|%C|/var/cache|; s|%L|/var/log|; s/\$\$/$/g
            s|^LogsDirectory=|mkdir -p /var/log/|p; s/^Environment=/export /p
            s/^ExecStart=(.*)/start() { exec \1; }/p; s/^ExecReload=(.*)/reload() { \1; }/p' > unit.sh
        exec 3< <(timeout 100 eip --on listen:127.0.0.1:0 run -n -c '
            id -un; cat /etc/envd/token /var/log/envd/audit.jsonl 2> /dev/null
            mkfifo gate; echo ready; cat gate' 2>&1)
        read -r waiting <&3
        docker run -d --name $name --pids-limit 100 --network host -e HOST_URL=${waiting##* } -v "$PWD:/given:ro" $name sh -c '
            unset A13N_ENVD_EXECUTION_UID A13N_ENVD_EXECUTION_GID
            mkdir /etc/envd; (umask 077; cat /given/token > /etc/envd/token); . /given/unit.sh; start' > /dev/null
        sed -u '/ready/q' <&3
        docker exec -e MAINPID=1 $name sh -c '. /given/unit.sh; reload; echo goes on > /workspace/gate'
        cat <&3
        docker exec $name sh -c 'grep -c requested /var/log/envd/audit.jsonl; ls -d /var/cache/envd/envd-spool'"#;
    assert_eq!(
        with_image(rig, script).await,
        "agent\nready\ngoes on\n1\n/var/cache/envd/envd-spool\n"
    );
}

fn compose() -> Option<&'static str> {
    ["docker compose", "docker-compose"].into_iter().find(|compose| {
        let mut ask = std::process::Command::new("sh");
        ask.args(["-c", &format!("{compose} version")]).output().is_ok_and(|it| it.status.success())
    })
}

/// Its one image has this machine's nginx, and the libraries of a debug build. No name is sought beyond Docker's own.
async fn the_hubs_example_loses_and_repeats_no_command(rig: &mut Rig) {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let script = format!(
        r#"export COMPOSE='{}' COMPOSE_PROJECT_NAME={} PORT={port}
        export PROGRAMS=$(dirname "$(command -v eip)") NGINX_IMAGE=$COMPOSE_PROJECT_NAME-nginx
        export BASE=$NGINX_IMAGE
        cp -r {}/../envd/deploy/hub example; mkdir -p root/{{bin,etc,tmp,run,var/lib/nginx,var/log/nginx}}
        cp --parents -L /usr/sbin/nginx $(ldd /usr/sbin/nginx $PROGRAMS/eip | grep -oP '\s\K/\S+' | sort -u) root
        cp /bin/busybox root/bin; for applet in $(/bin/busybox --list | grep -vx busybox); do ln -s busybox root/bin/$applet; done
        echo nobody:x:65534:65534::/:/bin/false > root/etc/passwd; echo nogroup:x:65534: > root/etc/group
        tar -C root -c . | docker import - $NGINX_IMAGE > /dev/null; cd example
        (echo services:; printf '  %s: {{ dns: 127.0.0.1 }}\n' hub nginx worker-{{1..5}}) > compose.override.yaml
        trap '[ $? = 0 ] || cat log <($COMPOSE logs --tail 20) >&2; $COMPOSE down -v -t 1 2> log; docker rmi $NGINX_IMAGE > log' EXIT
        (./setup.sh && $COMPOSE up -d && ./check.sh) 2> log | sed -E 's/[0-9]+ short/some short/'
        $COMPOSE exec -T worker-1 netstat -ltn | grep -v 127.0.0.11 | grep -c LISTEN || true"#,
        compose().expect("this needs Compose"),
        name(rig).to_lowercase(),
        env!("CARGO_MANIFEST_DIR"),
    );
    let said = "On each of 5 daemons, the long command and some short ones ran once.\n0\n";
    assert_eq!(ok(rig, &script).await, said);
}
