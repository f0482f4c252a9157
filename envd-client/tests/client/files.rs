use std::time::Duration;

use eip_envd::Config;
use envd_client::spec::types::{FileList, FileSearch, SearchMode};
use envd_client::{Error, ErrorType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::*;

#[tokio::test]
async fn files_of_any_size_survive_every_carrier() {
    for carrier in CARRIERS {
        let rig = Rig::new(carrier).await;
        for len in [0, 1, 256 << 10, (5 << 20) + 7] {
            let content = noise(len);
            assert_eq!(
                rig.session.write("blob", &content).await.unwrap().size_bytes,
                Some(len as u64)
            );
            assert!(std::fs::read(rig.local("blob")).unwrap() == content, "{carrier:?} {len}");
            assert!(rig.session.read("blob").await.unwrap() == content, "{carrier:?} {len}");
        }
    }
}

#[tokio::test]
async fn no_call_takes_the_parent_of_a_link_for_that_of_its_target() {
    let rig = Rig::new(Carrier::Pipe).await;
    let session = &rig.session;
    session.create_dir_all("store/package").await.unwrap();
    std::os::unix::fs::symlink("store/package", rig.local("link")).unwrap();
    session.write("notes", "near").await.unwrap();
    session.write("store/notes", "far").await.unwrap();

    for path in ["link/../notes", "./link/./../notes", "store/../link//../notes"] {
        for error in [
            session.read(path).await.unwrap_err(),
            session.write(path, "lost").await.unwrap_err(),
            session.save(path, "lost").await.unwrap_err(),
            session.remove_file(path).await.unwrap_err(),
            session.rename(path, "moved").await.unwrap_err(),
            session.copy("store/notes", path).await.unwrap_err(),
            session.folder_copy().upload(rig.local("store"), path).await.unwrap_err(),
        ] {
            assert!(error.to_string().contains("/link\" is a link"), "{path}: {error}");
        }
    }
    assert_eq!([rig.get("notes"), rig.get("store/notes")], ["near", "far"]);
    for path in ["store/../notes", "missing/../notes", "store/package/../../notes"] {
        assert_eq!(session.read(path).await.unwrap(), b"near", "{path}");
    }
}

#[tokio::test]
async fn the_conveniences_act_like_std_fs() {
    let rig = Rig::new(Carrier::Pipe).await;
    let session = &rig.session;
    session.create_dir_all("a/b").await.unwrap();
    session.write("a/./b/../one", "x\n").await.unwrap();
    session.patch("a/one", "@@ -1 +1 @@\n-x\n+y\n").await.unwrap();
    session.copy("a/one", "a/b/two").await.unwrap();
    session.rename("a/b/two", "two").await.unwrap();
    session.remove_dir_all("a").await.unwrap();
    assert_eq!(rig.get("two"), "y\n");
    session.remove_file("two").await.unwrap();
    assert_eq!(
        session.stat("two").await.unwrap_err().error_type(),
        Some(ErrorType::NotFoundOrDenied)
    );
    assert!(matches!(session.remove_dir_all("").await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn a_cause_is_exact_on_either_side_and_decides_the_io_kind() {
    use envd_client::Cause;
    let config = Config::default().limit("max_file_bytes", 4);
    let rig = Rig::with(Carrier::Pipe, config, Duration::ZERO).await;
    let (session, folders) = (&rig.session, rig.session.folder_copy());
    session.create_dir_all("d").await.unwrap();
    session.write("d/f", "x").await.unwrap();
    for (outcome, cause) in [
        (session.read("d").await.map(drop), Cause::IsADirectory),
        (session.save("d/f/g", "").await.map(drop), Cause::NotADirectory),
        (session.save("big", [0; 5]).await.map(drop), Cause::TooLarge),
        (session.download("d/f", rig.local("absent/f"), |_| {}).await, Cause::NotFound),
        (session.download("d/f", rig.local("d"), |_| {}).await, Cause::IsADirectory),
        (folders.upload(rig.local("absent"), "e").await.map(drop), Cause::NotFound),
        (folders.download("d", rig.local("d/f")).await.map(drop), Cause::AlreadyExists),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(error.cause(), Some(cause), "{error}");
        assert_eq!(std::io::Error::from(error).kind(), cause.into());
    }
}

#[tokio::test]
async fn a_dropped_transfer_changes_nothing_and_frees_its_slot() {
    for carrier in CARRIERS {
        let config = Config::full_control().limit("max_concurrent_file_transfers", 1);
        let rig = Rig::with(carrier, config, Duration::from_secs(60)).await;
        std::fs::write(rig.local("f"), noise(32 << 20)).unwrap();
        // A drop frees the slot in the background, so each step asks until it has.
        let reader = async || loop {
            match rig.session.open_file("f").await {
                Err(error) if error.error_type() == Some(ErrorType::Busy) => {}
                opened => break opened.unwrap(),
            }
        };
        let mut writer = rig.session.create_file("f").await.unwrap();
        writer.write_all(&noise(1 << 20)).await.unwrap();
        drop(writer);
        reader().await.read_u8().await.unwrap();
        assert_eq!(reader().await.info().size_bytes, Some(32 << 20));
    }
}

#[tokio::test]
async fn damage_on_the_way_is_caught_in_both_directions() {
    for carrier in [Carrier::Pipe, Carrier::Http] {
        let rig = Rig::new(carrier).await;
        std::fs::write(rig.local("f"), "original").unwrap();
        rig.relay.rewrite("original", "tampered");
        assert_eq!(
            rig.session.read("f").await.unwrap_err().error_type(),
            Some(ErrorType::IntegrityMismatch)
        );
        let upload = rig.session.write("g", "original\0").await;
        assert_eq!(upload.unwrap_err().error_type(), Some(ErrorType::IntegrityMismatch));
        assert!(!rig.local("g").exists());
    }
}

#[tokio::test]
async fn an_upload_that_was_refused_in_part_cannot_be_committed() {
    let rig =
        Rig::with(Carrier::Pipe, Config::default().limit("max_file_bytes", 4), Duration::ZERO)
            .await;
    let mut writer = rig.session.create_file("f").await.unwrap();
    writer.write_all(b"123").await.unwrap();
    assert!(writer.write_all(b"45").await.unwrap_err().to_string().contains("max_file_bytes"));
    assert!(writer.commit().await.is_err() && !rig.local("f").exists());
}

#[tokio::test]
async fn listings_hide_their_pages() {
    let rig = Rig::new(Carrier::Pipe).await;
    let names: Vec<_> = (100..250).map(|n| n.to_string()).collect();
    names.iter().for_each(|name| std::fs::write(rig.local(name), "hit\nhit\n").unwrap());
    let root = rig.session.resolve(".").unwrap();
    let listed = rig
        .session
        .list(FileList { max_results: 1, ..FileList::new(root.clone()) })
        .all()
        .await
        .unwrap();
    assert_eq!(listed.into_iter().map(|entry| entry.relative_path).collect::<Vec<_>>(), names);
    let found = rig
        .session
        .search(FileSearch::new(root, "hit".into(), SearchMode::Literal, 80))
        .all()
        .await
        .unwrap();
    assert_eq!(found.iter().map(|found| found.line_number).collect::<Vec<_>>(), [1, 2].repeat(150));
}
