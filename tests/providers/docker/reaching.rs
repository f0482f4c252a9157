//! Reaching the engine and the registry that the `docker` command would. That command writes the files.

use std::sync::Arc;

use eip_providers::{Category, Progress};
use parking_lot::Mutex;
use serde_json::json;

use super::engine::{Relay, containers, docker};
use crate::Suite;
use crate::command_line::{fails, ok};
use crate::rig::*;
use crate::stand_in::registry::{self, PASSWORD, Quirk};

/// Gives a script a `docker` folder of its own.
const OWN: &str =
    "export DOCKER_CONFIG=$PWD/docker; unset DOCKER_HOST DOCKER_CONTEXT; mkdir -p docker;";

pub(super) fn add(suite: &mut Suite) {
    // These drop `DOCKER_HOST`, and the usual engine would look for the image on the internet.
    let is_usual = std::env::var_os("DOCKER_HOST").is_none();
    let has_nginx = std::path::Path::new("/usr/sbin/nginx").exists();
    macro_rules! add {
        ($($case:ident if $can_run:expr,)*) => {
            $(suite.add(stringify!($case), Kind::Docker, is_usual && $can_run, $case);)*
        };
    }
    add! {
        a_context_chooses_the_engine_and_strands_no_container if true,
        a_context_that_is_down_strands_no_container if true,
        a_broken_config_stops_only_what_needs_it if true,
        a_pull_uses_the_login_or_its_helper if true,
        a_pull_that_stalls_shows_its_progress_and_ends if true,
        containers_get_the_proxies_of_the_clients_config if true,
        an_engine_is_reached_by_ssh if eip_testing::Sshd::is_available(),
        an_engine_is_reached_by_tls if has_nginx,
    }
}

async fn a_context_chooses_the_engine_and_strands_no_container(rig: &mut Rig) {
    let relay = Relay::start().await;
    // An engine that has no container.
    let (listener, empty) = listen().await;
    serve(listener, axum::Router::new().route("/_ping", axum::routing::get("OK")));
    let script = format!(
        r#"{OWN} engine() {{ eip env info $N | sed -n 's/^backend *//p'; }}
        docker context create near --docker host={}; docker context create empty --docker host=tcp://{empty}
        docker context use near; engine; DOCKER_CONTEXT=default engine; DOCKER_HOST=unix:///run/docker.sock engine
        eip run -- touch kept
        docker context use empty; eip ls"#,
        relay.host
    );
    let (code, said, complaint) = crate::command_line::shell(rig, &script).await;
    let expected = format!(
        "near\nempty\nnear\nDocker at {} (context near)\nDocker at unix:///var/run/docker.sock\n\
         Docker at unix:///run/docker.sock\nempty\nkept\n",
        relay.host
    );
    assert_eq!((code, said), (0, expected), "{complaint}");
    for step in ["ls", "env destroy $N --yes"] {
        fails(
            rig,
            &format!("DOCKER_HOST=tcp://{empty} eip {step}"),
            "was made in Docker at unix:///var/run",
        )
        .await;
    }
    fails(rig, &format!("{OWN} DOCKER_CONTEXT=absent eip ls"), "no Docker context \"absent\"")
        .await;
    assert_eq!(containers(&rig.options.environment_id).len(), 1);
}

async fn a_context_that_is_down_strands_no_container(rig: &mut Rig) {
    ok(
        rig,
        &format!("{OWN} docker context create down --docker host=unix://$PWD/no.sock &> /dev/null"),
    )
    .await;
    let look = format!("{OWN} DOCKER_CONTEXT=down eip ls");
    // Nothing is made on an engine that the user has not chosen.
    fails(rig, &look, "no.sock (context down)").await;
    ok(rig, &format!("{OWN} eip run -- touch kept")).await;
    assert_eq!(ok(rig, &look).await, "kept\n");
}

async fn a_broken_config_stops_only_what_needs_it(rig: &mut Rig) {
    let broken = format!("{OWN} echo '{{' > docker/config.json;");
    let file = rig.path("work/docker/config.json").display().to_string();
    for complaint in [&*file, "mend it, or set DOCKER_HOST"] {
        fails(rig, &format!("{broken} eip ls"), complaint).await;
    }
    let named = format!("{broken} export DOCKER_HOST=unix:///var/run/docker.sock;");
    let (code, _, warning) = crate::command_line::shell(rig, &format!("{named} eip ls")).await;
    assert!(code == 0 && warning.contains("gets no proxies"), "{warning}");
    ok(rig, &format!("{broken} DOCKER_CONTEXT=default eip ls")).await;
    let (image, _) = private_image(rig, Quirk::NeedsLogin).await;
    fails(
        rig,
        &format!("{named} eip --on docker:{image} ls"),
        &format!("cannot be read: {file:?}"),
    )
    .await;
}

async fn an_engine_is_reached_by_ssh(rig: &mut Rig) {
    let (client, url) = crate::ssh::serve(&rig.path("ssh")).await;
    let reach = format!("{OWN} export EIP_SSH={client} DOCKER_HOST={url}/var/run/docker.sock;");
    let script = format!(
        "{reach} head -c 3000000 /dev/urandom > sent; eip cp sent :; eip cat sent | cmp - sent; echo same"
    );
    assert_eq!(ok(rig, &script).await, "same\n");
    fails(rig, &format!("{reach} true > ../ssh/user.pub; eip ls"), "Permission denied").await;
}

async fn an_engine_is_reached_by_tls(rig: &mut Rig) {
    let address = listen().await.1;
    // The certificates are made as Docker's manual makes them. Nginx stands for the engine's own TLS.
    let script = format!(
        r#"{OWN} new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        leaf='-CA ca.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE'
        {{ $new -subj /CN=authority -keyout ca-key.pem -out ca.pem
        $new -subj /CN=engine $leaf -addext subjectAltName=IP:127.0.0.1 -keyout server-key.pem -out server.pem
        $new -subj /CN=client $leaf -keyout key.pem -out cert.pem; }} 2> /dev/null
        echo "daemon off; master_process off; pid $PWD/pid; events {{}} http {{ access_log off;
            client_body_temp_path $PWD; proxy_temp_path $PWD; client_max_body_size 0; server {{
            listen {address} ssl; ssl_certificate $PWD/server.pem; ssl_certificate_key $PWD/server-key.pem;
            ssl_client_certificate $PWD/ca.pem; ssl_verify_client on;
            location / {{ proxy_pass http://unix:/var/run/docker.sock; proxy_http_version 1.1;
                proxy_set_header Upgrade \$http_upgrade; proxy_set_header Connection \$http_connection; }} }} }}" > nginx.conf
        /usr/sbin/nginx -e $PWD/nginx.log -c $PWD/nginx.conf & trap "kill $!" EXIT
        until [ -s pid ]; do kill -0 $!; sleep 0.02; done
        DOCKER_HOST=tcp://{address} DOCKER_TLS_VERIFY=1 DOCKER_CERT_PATH=$PWD eip run -- echo by variables
        docker context create safe --docker host=tcp://{address},ca=ca.pem,cert=cert.pem,key=key.pem &> /dev/null
        DOCKER_CONTEXT=safe eip run -- echo by context
        DOCKER_HOST=tcp://{address} DOCKER_TLS_VERIFY=1 eip ls 2>&1 | grep -o 'not signed by an authority' || true"#
    );
    assert_eq!(ok(rig, &script).await, "by variables\nby context\nnot signed by an authority\n");
}

async fn private_image(rig: &Rig, quirk: Quirk) -> (String, String) {
    let own = docker(&["version", "-f", "{{.Server.Arch}}"]);
    let address =
        registry::serve_image("eiptest/private", &own, quirk, &rig.options.environment_id).await;
    (format!("{address}/eiptest/private"), address)
}

async fn a_pull_uses_the_login_or_its_helper(rig: &mut Rig) {
    let (image, address) = private_image(rig, Quirk::NeedsLogin).await;
    let run = format!("eip --on docker:{image} run -- echo pulled; docker rmi {image} > /dev/null");
    fails(rig, &format!("{OWN} {run}"), "run `docker login`").await;
    let login = format!(
        "{OWN} echo {PASSWORD} | docker login -u reader --password-stdin {address} &> /dev/null;"
    );
    assert_eq!(ok(rig, &format!("{login} {run}")).await, "pulled\n");

    let store =
        format!(r#"{OWN} PATH=$PWD:$PATH; echo '{{"credsStore": "vault"}}' > docker/config.json;"#);
    fails(rig, &format!("{store} {run}"), "docker-credential-vault cannot be run").await;
    let helper = format!(
        "#!/bin/sh\ngrep -qx {address} && echo '{}'",
        json!({ "Username": "reader", "Secret": PASSWORD })
    );
    std::fs::write(rig.path("work/helper"), helper).unwrap();
    assert_eq!(
        ok(rig, &format!("{store} install helper docker-credential-vault; {run}")).await,
        "pulled\n"
    );
}

async fn a_pull_that_stalls_shows_its_progress_and_ends(rig: &mut Rig) {
    let (image, _) = private_image(rig, Quirk::Stalls).await;
    rig.configuration = json!({ "image": image, "request_timeout_seconds": 10 });
    let last = Arc::new(Mutex::new(None));
    let heard = last.clone();
    rig.options.on_progress(move |step| *heard.lock() = Some(step));
    let error = rig.refusal().await;
    assert!(
        error.category() == Category::Timeout && error.to_string().contains("has sent nothing"),
        "{error}"
    );
    let last = last.lock();
    assert!(
        matches!(*last, Some(Progress::Pulling { done, total }) if 0 < done && done < total),
        "{last:?}"
    );
}

async fn containers_get_the_proxies_of_the_clients_config(rig: &mut Rig) {
    rig.configuration["environment"] = json!({ "no_proxy": "own" });
    let proxies = json!({ "proxies": { "default": { "httpsProxy": "http://gate:3128", "noProxy": "corp" } } });
    let script = format!(
        "{OWN} printf '\\xef\\xbb\\xbf%s\\r\\n' '{proxies}' > docker/config.json; eip run -- env | grep -i _proxy | LC_ALL=C sort"
    );
    assert_eq!(
        ok(rig, &script).await,
        "HTTPS_PROXY=http://gate:3128\nNO_PROXY=corp\nhttps_proxy=http://gate:3128\nno_proxy=own\n"
    );
}
