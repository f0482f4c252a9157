//! A developer's checkout in a container, an image's own settings, and another's container.

use super::{engine, name};
use crate::command_line::ok;
use crate::rig::*;
use crate::{Suite, cases};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] =>
        a_mount_is_guarded_and_left_as_it_was,
        a_guard_comes_back_when_the_host_replaces_its_file,
        an_image_has_its_folder_profile_and_entrypoint,
        anothers_container_is_entered_and_left_running,
        init_makes_an_environment_of_a_devcontainer,
    );
}

async fn script(rig: &Rig, script: &str) -> String {
    let set_up = r#"export HOME=$PWD; git config --global user.name Ada; git config --global user.email a@example.com
        git init -q app; cd app; git commit -q --allow-empty -m first"#;
    let (name, base) = (name(rig), engine::image());
    let printed = ok(rig, &format!("name={name} base={base}; {set_up}\n{script}")).await;
    printed.replace(rig.path("work").to_str().unwrap(), "@")
}

async fn a_mount_is_guarded_and_left_as_it_was(rig: &mut Rig) {
    let steps = r#"before=$(find . | sort); mkdir ../data; git worktree add -q ../topic
        plant='for f in $G/config $G/hooks/pre-commit $G/commondir .eip/a; do echo x >> $f && echo planted $f; done; mv .git g'
        eip --on docker:$base --mount . --mount ../data:/data:ro run -e G=.git -c "pwd; touch new .git/ok; { $plant; touch /data/f; } 2> /dev/null; tail -n 2 ~/.config/git/config; whoami"
        (cd ../topic; eip --on docker:$base --mount . run -e G=../app/.git -c "cat \$G/HEAD | cut -c1-4; { $plant; } 2> /dev/null; ls")
        git worktree remove ../topic; git branch -qD topic; rm new .git/ok; ls ../data
        comm -13 <(echo "$before") <(find . | sort) | grep -v packed-refs || true
        eip --on docker:$base --mount . --allow-write .git/hooks run touch .git/hooks/mine; ls .git/hooks/mine
        eip --on docker:$base --mount absent ls 2>&1 | grep -o 'there is no' || true"#;
    let identity = "\tname = \"Ada\"\n\temail = \"a@example.com\"\n";
    assert_eq!(
        script(rig, steps).await,
        format!("@/app\n{identity}eip\nref:\n.git/hooks/mine\nthere is no\n")
    );
}

async fn a_guard_comes_back_when_the_host_replaces_its_file(rig: &mut Rig) {
    let steps = r#"export EIP_TRUST=1 EIP_TARGET=dev; eip init --image $base > /dev/null
        trap 'eip env destroy dev --yes' EXIT
        eip run touch /tmp/kept; git config a.b c
        eip run -c 'ls /tmp/kept; (echo x >> .git/config) 2> /dev/null || echo guarded' 2>&1 | grep -o 'restarts\|kept\|guarded$'
        exec 3< <(eip run -c 'echo ready; sleep 600' 2>&1); read -r _ <&3
        git config a.b d; grep -o restarts <&3"#;
    assert_eq!(script(rig, steps).await, "restarts\nkept\nguarded\nrestarts\n");
}

async fn an_image_has_its_folder_profile_and_entrypoint(rig: &mut Rig) {
    let steps = r#"trap 'docker rmi $name > /dev/null' EXIT
        cat > Dockerfile <<EOF
FROM $base
LABEL of=$name
RUN mkdir -p /etc /opt/env /opt/own && echo 'echo noise; export PATH=/opt/env:/bin' > /etc/profile && ln -s /bin/busybox /opt/env/uname
ENV PATH=/opt/own:/bin
WORKDIR /testbed
USER 4321
ENTRYPOINT ["env", "PREPARED=yes"]
EOF
        docker build -t $name . > log 2>&1
        look='pwd; ls -d /workspace; echo $PATH ${PREPARED-no}; touch ~/f'
        eip --on docker:$name run -c "$look"; eip --on docker:$name --entrypoint run -c "$look" | tail -n 1
        eip --on docker:$name shell sh -c 'echo $LANG; stty -a | grep -ow -- "-\?iutf8"' | tr -d '\r'"#;
    let path = "/opt/env:/opt/own:/bin";
    assert_eq!(
        script(rig, steps).await,
        format!("/testbed\n/workspace\n{path} no\n{path} yes\nC.UTF-8\niutf8\n")
    );
}

async fn anothers_container_is_entered_and_left_running(rig: &mut Rig) {
    let steps = r#"trap 'docker rm -f $name > /dev/null' EXIT
        complaint() { eip --on container:$name ls 2>&1 | grep -o "$1" || true; }
        complaint 'there is no container'
        docker run -d --name $name --pids-limit 100 -w /srv --tmpfs /tmp:exec -u 4321 $base sleep 600 > /dev/null
        eip --on container:$name run -c 'pwd; id -u'; docker inspect -f '{{.State.Status}}' $name
        docker kill $name > /dev/null; complaint 'start it first'"#;
    assert_eq!(
        script(rig, steps).await,
        "there is no container\n/srv\n4321\nrunning\nstart it first\n"
    );
}

async fn init_makes_an_environment_of_a_devcontainer(rig: &mut Rig) {
    let steps = r#"export EIP_TRUST=1; mkdir .devcontainer; echo $name > copied
        printf 'FROM %s\nARG FILE\nCOPY $FILE /\n' $base > .devcontainer/Dockerfile
        printf '\xef\xbb\xbf{ // Ours\r\n"build": {"dockerfile": "Dockerfile", "context": "..", "args": {"FILE": "copied"}}, "features": {},
            "containerEnv": {"A": "b \\"c"}, "postCreateCommand": ["touch", "set up"],}' > .devcontainer/devcontainer.json
        eip init > advice 2> complaint; grep -o 'left out: features$' complaint; grep -c -- '--on.*dev.*--yield-after' advice
        eip --on dev run -c 'cmp copied /copied; echo $A; ls set*'
        image=$(docker inspect -f '{{.Image}}' $(eip --on dev run hostname))
        trap 'eip env destroy dev --yes; docker rmi $image > /dev/null' EXIT
        echo 'ENV B=c' >> .devcontainer/Dockerfile; eip --on dev run true 2>&1 | grep -o 'builds it again'
        eip init 2>&1 | grep -o exists || true"#;
    assert_eq!(
        script(rig, steps).await,
        "left out: features\n4\nb \"c\nset up\nbuilds it again\nexists\n"
    );
}
