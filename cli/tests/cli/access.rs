//! Who may enter a daemon, and how that changes while it runs.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use crate::rig::*;

/// `authority NAME` makes one, and `certify NAME AUTHORITY` a certificate for 127.0.0.1 and host.test.
const PKI: &str = r#"
    req() { openssl req -x509 -newkey ed25519 -nodes -subj /CN=$1 -keyout $1.key -out $1.pem "${@:2}" 2> /dev/null; }
    authority() { req $1; }
    certify() { req $1 -CA $2.pem -CAkey $2.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:host.test; }
"#;

#[test]
fn a_replaced_token_is_taken_only_for_the_overlap() {
    for (overlap, old_is_taken) in [(600, true), (0, false)] {
        let folder = Folder::new();
        folder.ok("echo old | tee old > token; echo new > new");
        let (mut envd, eip) =
            folder.serve(&format!("--token-file token --token-overlap {overlap}"));
        folder.ok(&format!("cp new next; mv next token; {eip} --token-file new run true"));
        assert_eq!(folder.run(&format!("{eip} --token-file old run true")).0 == 0, old_is_taken);

        folder.ok(&format!("echo two secrets > token; kill -HUP {}", envd.0.id()));
        let warning = line_from(envd.0.stderr.as_mut(), "token file");
        assert!(!warning.contains("secrets"), "{warning}");
        folder.ok(&format!("{eip} --token-file new run true"));
    }
}

#[test]
fn named_tokens_expire_and_one_only_reads() {
    let folder = Folder::new();
    folder.ok(r#"hash() { echo $1 | sha256sum | cut -c1-64; }; mkdir d; echo text > d/f
        printf '{"tokens": [{"name": "ci", "sha256": "%s"}, {"name": "viewer", "sha256": "%s", "read_only": true},
            {"name": "past", "sha256": "%s", "expires_at": "2020-01-01"}]}' $(hash a) $(hash b) $(hash c) > tokens.json"#);
    let (_envd, eip) = folder.serve("--tokens tokens.json --audit-log audit");
    folder.fails(&format!("EIP_TOKEN=c {eip} ls"), 2, "refused the token");
    folder.ok(&format!("EIP_TOKEN=a {eip} run -d sleep 600"));
    let viewer = format!("EIP_TOKEN=b {eip}");
    let seen = folder
        .ok(&format!("{viewer} cat d/f; {viewer} cp -r :d copy; cat copy/f; {viewer} grep text d"));
    assert_eq!(seen, "text\ntext\nd/f:1:text\n");
    for action in [
        "cp d/f :g",
        "cp :d/f :g",
        "ps",
        "sessions --end $(grep -o 's-[0-9a-z]*' audit | head -n 1)",
    ] {
        folder.fails(&format!("{viewer} {action}"), 2, "this token is read-only");
    }
    folder.fails(&format!("{viewer} run touch g"), 125, "this token is read-only");
    for path in ["tokens.json", "audit", "/proc/self/mem"] {
        folder.fails(&format!("{viewer} cat {path}"), 2, "the daemon's own files");
    }
    assert!(!folder.join("g").exists());
    let audit = folder.ok("grep refused audit");
    assert!(
        audit.contains("`past` has expired") && audit.contains(r#""token":"viewer""#),
        "{audit}"
    );
    // An unknown token makes the daemon look at the file at once.
    folder.run(&format!("rm tokens.json; EIP_TOKEN=d {eip} ls"));
    folder.fails(&format!("{viewer} ls"), 2, "refused the token");
}

#[test]
fn a_proxys_password_stays_with_the_daemon() {
    let folder = Folder::new();
    let is_root = folder.ok("id -u") == "0\n";
    let flags = if is_root {
        "--on 'stdio:envd stdio --execution-uid 65534 --execution-gid 65534 --default-working-directory /'"
    } else {
        "--sandbox"
    };
    let (_, seen, _) = folder
        .run(&format!("https_proxy=http://u:p@ss@gate:3128 eip {flags} run printenv https_proxy"));
    assert_eq!(seen, "http://gate:3128\n");
}

#[test]
fn certificates_rotate_in_either_order_and_a_client_needs_its_own() {
    let folder = Folder::new();
    folder.ok(&format!(
        "{PKI} authority one; authority two; certify live one; certify next two; certify me one; certify stranger two"
    ));
    let (mut envd, eip) =
        folder.serve("--tls-cert live.pem --tls-key live.key --tls-client-ca one.pem");
    let eip = format!("{eip} --token-file 'my state/envd/token' ls");
    let as_me = format!("{eip} --client-cert me.pem --client-key me.key");
    folder.fails(&format!("{eip} --ca-file one.pem"), 2, "give --client-cert");
    folder.fails(
        &format!("{} --ca-file one.pem", as_me.replace("me.", "stranger.")),
        2,
        "refused the client certificate",
    );
    folder.fails(&eip.replace("https", "http"), 2, "use https://");
    folder.fails(
        &format!("SSL_CERT_FILE=absent SSL_CERT_DIR=absent {as_me}"),
        2,
        "none were found",
    );
    folder.ok(&format!("envd health {}", eip.split(' ').nth(2).unwrap()));

    let hang_up = format!("kill -HUP {}", envd.0.id());
    folder.ok(&format!("cp next.key live.key; {hang_up}"));
    let mut log = BufReader::new(envd.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(
        log.next().unwrap().contains("is not the key of")
            && log.next().unwrap().contains("reload of tokens")
    );
    folder.ok(&format!("{as_me} --ca-file one.pem; cp next.pem live.pem; {hang_up}"));
    assert!(log.any(|line| line.contains("reload of tokens")));
    folder.ok(&format!("{as_me} --ca-file two.pem"));
}

/// Reads the head of a request, in lower case.
fn head(socket: &TcpStream) -> String {
    let lines = BufReader::new(socket).lines().map(Result::unwrap);
    lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase() + "\n").collect()
}

#[test]
fn a_proxy_gets_its_headers_and_its_refusal_is_named_as_its_own() {
    let (folder, proxy) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    folder.ok(r"printf '\xef\xbb\xbf# Login\r\nX-Key: secret\r\n\r\n' > headers");
    let eip = format!("EIP_TOKEN=t eip --on http://{}/a/b/ ls", proxy.local_addr().unwrap());
    let asked = std::thread::spawn(move || {
        let mut socket = proxy.accept().unwrap().0;
        let head = head(&socket);
        socket.write_all(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n").unwrap();
        (head, socket)
    });
    folder.fails(&format!("{eip} --header @headers --header 'X-Team: 7'"), 2, "a proxy at");
    let head = asked.join().unwrap().0;
    assert!(
        ["post /a/b/eip/control ", "x-key: secret\n", "x-team: 7\n"]
            .iter()
            .all(|it| head.contains(it)),
        "{head}"
    );
    folder.fails(&format!("{eip} --header 'Authorization: x'"), 2, "EIP needs the header");
}

#[test]
fn dial_goes_through_the_proxy_that_the_variables_name() {
    let (folder, proxy) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    folder.ok(&format!("{PKI} authority ca; certify live ca"));
    let (_server, eip) = folder.serve("--tls-cert live.pem --tls-key live.key");
    let (address, upstream) =
        (proxy.local_addr().unwrap(), eip.rsplit('/').next().unwrap().to_owned());
    std::thread::spawn(move || {
        for mut near in proxy.incoming().map(Result::unwrap) {
            let head = head(&near);
            if !(head.starts_with("connect host.test:443 ") && head.contains("basic dtpwqa==")) {
                near.write_all(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n").unwrap();
                continue;
            }
            near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let far = TcpStream::connect(&upstream).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    let dial = "NO_PROXY= no_proxy= EIP_TOKEN=t envd dial wss://host.test --ca-file ca.pem";
    folder.fails(
        &format!("HTTPS_PROXY={address} {dial}"),
        1,
        &format!("the proxy {address} answered 407"),
    );
    // The server is no host, so a daemon that gets through to it is refused by HTTP.
    folder.fails(
        &format!("HTTPS_PROXY= https_proxy=http://u:p%40@{address} {dial}"),
        1,
        "the host answered 405",
    );
}
