//! Saving files, and copying folders.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use eip_envd::Config;
use envd_client::{Error, ErrorType};
use tokio::io::AsyncReadExt;

use crate::rig::*;

#[tokio::test]
async fn a_transfer_that_is_cut_starts_again() {
    let content = [noise(3 << 20), b"the-middle".into(), noise(1 << 20)].concat();
    for carrier in [Carrier::Pipe, Carrier::Http] {
        let rig = Rig::new(carrier).await;
        fs::write(rig.local("source"), &content).unwrap();
        for moment in ["the-middle", "file.commit_writer"] {
            rig.relay.cut_at(moment);
            let source = tokio::fs::File::open(rig.local("source")).await.unwrap();
            rig.session.upload(source, moment, |_| {}).await.unwrap();
            assert!(rig.relay.has_cut() && fs::read(rig.local(moment)).unwrap() == content);
        }
        rig.relay.cut_at("the-middle");
        rig.session.download("source", rig.local("down"), |_| {}).await.unwrap();
        assert!(rig.relay.has_cut() && fs::read(rig.local("down")).unwrap() == content);
    }
}

#[tokio::test]
async fn a_download_never_joins_two_versions_of_a_file() {
    let rig = Rig::standard(Carrier::Pipe).await;
    fs::write(rig.local("f"), vec![b'a'; 32 << 20]).unwrap();
    let mut reader = rig.session.open_file("f").await.unwrap();
    assert_eq!(reader.read_u8().await.unwrap(), b'a');
    fs::write(rig.local("next"), vec![b'b'; 32 << 20]).unwrap();
    fs::rename(rig.local("next"), rig.local("f")).unwrap();
    rig.relay.cut();
    let error = reader.read_to_end(&mut Vec::new()).await.unwrap_err();
    assert_eq!(error.downcast::<Error>().unwrap().error_type(), Some(ErrorType::Conflict));
}

#[tokio::test]
async fn a_daemon_without_saves_still_keeps_private_files_and_links() {
    let rig = Rig::standard(Carrier::Pipe).await;
    let session = &rig.session;
    let make =
        "echo secret > key; chmod 600 key; echo old > f; ln -s f link; echo old > g; ln g twin";
    session.shell(make).status().await.unwrap();
    let key = tokio::fs::File::open(rig.local("key")).await.unwrap();
    session.upload(key, "up", |_| {}).await.unwrap();
    session.download("key", rig.local("down"), |_| {}).await.unwrap();
    for copy in ["up", "down"] {
        let bits = fs::metadata(rig.local(copy)).unwrap().mode() & 0o777;
        assert_eq!((bits, &*rig.get(copy)), (0o600, "secret\n"));
    }
    session.save("link", "new").await.unwrap();
    assert!(rig.local("link").is_symlink() && rig.get("f") == "new");
    assert!(session.save("g", "new").await.unwrap_err().to_string().contains("other hard links"));
}

#[tokio::test]
async fn a_process_that_has_the_file_open_stays_connected_to_it() {
    use std::io::Write;
    let rig = Rig::new(Carrier::Pipe).await;
    let mut log = fs::File::options().create(true).append(true).open(rig.local("log")).unwrap();
    log.write_all(b"old\n").unwrap();
    rig.session.replace("log", "old\n", "new\n").await.unwrap();
    log.write_all(b"later\n").unwrap();
    assert_eq!(rig.get("log"), "new\nlater\n");
}

#[tokio::test]
async fn a_folder_copy_that_is_cut_starts_again() {
    let rig = Rig::new(Carrier::Pipe).await;
    fs::create_dir(rig.local("src")).unwrap();
    let content = [noise(1 << 20), b"the-middle".into(), noise(1 << 20)].concat();
    fs::write(rig.local("src/f"), &content).unwrap();
    rig.relay.cut_at("the-middle");
    rig.session.folder_copy().upload(rig.local("src"), "up").await.unwrap();
    assert!(rig.relay.has_cut() && fs::read(rig.local("up/f")).unwrap() == content);
    rig.relay.cut_at("the-middle");
    rig.session.folder_copy().download("src", rig.local("down")).await.unwrap();
    assert!(rig.relay.has_cut() && fs::read(rig.local("down/f")).unwrap() == content);
}

#[tokio::test]
async fn without_archives_commands_keep_links_modes_and_times() {
    let rig = Rig::standard(Carrier::Pipe).await;
    let make = r#"mkdir -p src/{empty,sub,skip}; cd src; echo a > "sub/it's \$a"; touch skip/b key
        chmod 751 sub sub/*; chmod 600 key; ln -s sub link; touch -h -d 2001-02-03 * sub/* ."#;
    assert!(rig.session.shell(make).status().await.unwrap().success());
    let mut copy = rig.session.folder_copy();
    copy.exclude("skip");
    assert_eq!(copy.upload(rig.local("src"), "up").await.unwrap(), 0);
    assert_eq!(copy.download("src", rig.local("down")).await.unwrap(), 0);
    let list = async |folder| {
        let script = format!("cd {folder}; find . -printf '%p %m %Ts %l\n' | sort; cat sub/*");
        String::from_utf8(rig.session.shell(script).output().await.unwrap().stdout).unwrap()
    };
    let whole = list("src").await;
    let expected: String =
        whole.split_inclusive('\n').filter(|line| !line.contains("skip")).collect();
    assert_eq!([list("up").await, list("down").await], [expected.clone(), expected]);
}

#[tokio::test]
async fn without_archives_or_commands_what_is_lost_is_named() {
    let rig = Rig::standard_with(Carrier::Pipe, Config::default(), Duration::ZERO).await;
    fs::create_dir(rig.local("src")).unwrap();
    fs::write(rig.local("src/f"), "text").unwrap();
    symlink("f", rig.local("src/link")).unwrap();
    let named = Arc::new(Mutex::new(Vec::new()));
    let told = named.clone();
    let mut copy = rig.session.folder_copy();
    copy.on_skip(move |path, _| told.lock().unwrap().push(path.display().to_string()));
    let up = copy.upload(rig.local("src"), "up").await.unwrap_err().to_string();
    let down = copy.download("src", rig.local("down")).await.unwrap_err().to_string();
    assert!(up.contains("times and modes were lost") && down.contains("modes were lost"));
    assert_eq!(*named.lock().unwrap(), ["link", "link"]);
    assert_eq!([rig.get("up/f"), rig.get("down/f")], ["text", "text"]);
}
