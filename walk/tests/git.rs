//! The walker against real Git.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use eip_walk::{Ignore, Kind, Options, Place, Walk};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// A user whose home holds the repository `app`.
#[derive(Clone)]
struct User {
    home: PathBuf,
}

impl Place for User {
    fn variable(&self, name: &str) -> Option<OsString> {
        match name {
            "HOME" => Some(self.home.clone().into()),
            "GIT_CONFIG_NOSYSTEM" => Some("1".into()),
            _ => None,
        }
    }
}

impl User {
    fn new() -> (Self, tempfile::TempDir) {
        let home = tempfile::tempdir().unwrap();
        let user = Self { home: home.path().into() };
        user.sh(".", "git init -q --template= app; mkdir -p app/.git/info .config/git");
        (user, home)
    }

    fn sh(&self, folder: &str, script: &str) -> String {
        let prelude = r#"
            put() { for f; do mkdir -p "$(dirname "$f")"; echo x > "$f"; done; }
            commit() { git -c user.name=n -c user.email=n@example.com commit -qm m; }"#;
        let output = Command::new("bash")
            .args(["-ec", &format!("{prelude}\n{script}")])
            .current_dir(self.home.join(folder))
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", &self.home)
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// Git names a repository inside another as one entry, so it is asked again there.
    fn asks_git(&self, folder: &str) -> BTreeSet<String> {
        let listed = self.sh(folder, "git ls-files -z --cached --others --exclude-standard");
        let mut files = BTreeSet::new();
        for name in listed.split_terminator('\0').map(|name| name.trim_end_matches('/')) {
            let path = format!("{folder}/{name}");
            if fs::symlink_metadata(self.home.join(&path)).is_ok_and(|found| found.is_dir()) {
                files.extend(self.asks_git(&path).iter().map(|inner| format!("{name}/{inner}")));
            } else {
                files.insert(name.into());
            }
        }
        files
    }

    fn walk(&self, folder: &str, ignore: Ignore) -> Walk {
        let options = Options { ignore, ..Options::default() };
        Walk::new(&self.home.join(folder), options, self.clone()).unwrap()
    }

    fn walks(&self, folder: &str, ignore: Ignore) -> BTreeSet<String> {
        let entries = self.walk(folder, ignore).map(Result::unwrap);
        let files = entries.filter(|entry| entry.kind != Kind::Folder);
        files.map(|file| file.relative.to_string_lossy().into()).collect()
    }
}

/// Runs `script` in `app`. Git and the walker must then both find `expected` in `folder`.
#[track_caller]
fn check(script: &str, folder: &str, expected: &str) {
    let (user, _home) = User::new();
    user.sh("app", script);
    let expected: BTreeSet<_> = expected.split(' ').map(String::from).collect();
    assert_eq!(user.asks_git(folder), expected, "Git, after {script}");
    assert_eq!(user.walks(folder, Ignore::Git), expected, "the walker, after {script}");
}

#[test]
fn ignore_files_count_from_the_top_of_the_repository_down() {
    let script = r"echo '*' > ../.gitignore; printf '*.log\n/src/gen\n' > .gitignore
        put a src/a src/a.log src/gen/b src/sub/gen/b; ln -s ../../../.gitignore src/sub/.gitignore";
    check(script, "app", ".gitignore a src/a src/sub/.gitignore src/sub/gen/b");
    check(script, "app/src", "a sub/.gitignore sub/gen/b");
}

#[test]
fn globs_are_those_of_git() {
    let script = r"put a b '{a,b}' 7.n x.n 'sp ' '#h' '!n' d/e é1 '[' up.Z
        printf '\xef\xbb\xbf{a,b}\r\n[[:digit:]].n\nsp\\ \n\\#h  \n\\!n\nd[!x]e\n?1\n[\n*.z\n.*' > .gitignore";
    check(script, "app", "a b x.n d/e é1 [ up.Z");
    check(&format!("{script}; git config core.ignoreCase true"), "app", "a b x.n d/e é1 [");
}

#[test]
fn the_repositorys_list_and_the_users_apply_in_order() {
    let script = r"put a b c d; printf 'a\nb\nc\n' > ~/.config/git/ignore
        printf '!b\n!c\nd\n' > .git/info/exclude; printf 'c\n!d\n' > .gitignore";
    check(script, "app", ".gitignore b d");
}

#[test]
fn the_users_list_is_where_the_settings_say() {
    let setup = r#"put a b; echo b > ~/.config/git/ignore; echo a > ~/'my #list'
        printf '\xef\xbb\xbf; note\r\n[Core]\r\n\tsymlinks\r\n\tExcludesFile = "~/my #"\\\r\nlist  # why\r\n' > ~/set
        when() { printf '[includeIf "%s"] path = set\n' "$1" > ~/.gitconfig; }"#;
    for (script, expected) in [
        ("cp ~/set ~/.gitconfig", "b"),
        ("cp ~/set ~/.config/git/config", "b"),
        ("git config --global include.path '~/set'", "b"),
        ("git config core.excludesFile '../my #list'", "b"),
        ("cp ~/set ~/.gitconfig; git config core.excludesFile ''", "a b"),
        ("git config extensions.worktreeConfig true; cp ~/set .git/config.worktree", "b"),
        ("when 'gitdir:~/app/'", "b"),
        ("when gitdir:./app/.git", "b"),
        ("when gitdir/i:APP/", "b"),
        ("when gitdir:APP/", "a"),
        ("when onbranch:fix/; git checkout -qb fix/it", "b"),
        ("when onbranch:fix/", "a"),
    ] {
        check(&format!("{setup}\n{script}"), "app", expected);
    }
}

#[test]
fn tracked_files_stay_in_every_form_of_index() {
    for (before, after) in [
        ("", ""),
        ("", "git update-index --index-version 4"),
        ("", "git update-index --skip-worktree a.log"),
        ("git config core.splitIndex true; git config splitIndex.maxPercentChange 100", ""),
        ("rm -r .git; git init -q --object-format=sha256", ""),
    ] {
        let script = format!(
            r"{before}
            put a.log b.log c.log out/deep/kept out/deep/new out/new many/{{1..200}}.log
            printf '*.log\nout\n!new\n' > .gitignore; git add -f a.log b.log many out/deep/kept
            git update-index --$(git config core.splitIndex >/dev/null || echo no-)split-index
            git rm -qr --cached b.log many; echo y > a.log; git add -f a.log c.log
            {after}"
        );
        check(&script, "app", ".gitignore a.log c.log out/deep/kept");
        check(&script, "app/out", "deep/kept");
    }
}

#[test]
fn a_linked_working_tree_has_its_own_index_and_the_shared_list() {
    let script = "put a; git add a; commit; echo '*.log' > .git/info/exclude
        git worktree add -q ../linked; cd ../linked; put b.log c.log; git add -f b.log";
    check(script, "linked", "a b.log");
}

#[test]
fn submodules_and_nested_repositories_keep_their_own_rules() {
    let script = r"git init -q ../lib; (cd ../lib; put a.log b.o; echo '*.o' > .gitignore; git add -f .; commit)
        git -c protocol.file.allow=always submodule -q add ../lib vendor/lib; put vendor/lib/{c.o,d.log}
        git init -q nested; put nested/{e.log,f}; echo f > nested/.git/info/exclude
        git init -q hidden; put hidden/g plain/{.git/x,h.log}
        put late/{i,j.log}; git add late/i; git init -q late
        printf '*.log\nvendor\nhidden\n.git*\n' > .gitignore";
    let library = "vendor/lib/.gitignore vendor/lib/a.log vendor/lib/b.o vendor/lib/d.log";
    check(script, "app", &format!(".gitmodules late/i nested/e.log {library}"));
}

#[test]
fn an_ignored_folder_that_is_named_is_walked() {
    let (user, _home) = User::new();
    user.sh(
        "app",
        r"printf '*\n.env\n' > .gitignore; put new/{a,.env} old/{a,b}; git add -f old/a",
    );
    let found = |folder, ignore| Vec::from_iter(user.walks(folder, ignore)).join(" ");
    assert_eq!(found("app/new", Ignore::Git), "a");
    assert_eq!(found("app/old", Ignore::Git), "a");
    assert_eq!(found("app/old", Ignore::GitBelowRoot), "a b");
}

#[test]
fn outside_a_repository_the_ignore_files_and_the_users_list_apply() {
    let (user, _home) = User::new();
    user.sh(".", "put p/src/{a,b,c}; echo a > p/.gitignore; echo /b > .config/git/ignore");
    assert_eq!(Vec::from_iter(user.walks("p/src", Ignore::Git)), ["c"]);
    assert_eq!(Vec::from_iter(user.walks("p/src", Ignore::IgnoreFiles)), ["b", "c"]);
}

#[test]
fn a_walk_is_in_byte_order_and_starts_anywhere() {
    let (user, _home) = User::new();
    user.sh("app", "put a0 a/b/c a/d a-b");
    let all = ["a", "a-b", "a/b", "a/b/c", "a/d", "a0"];
    for (at, start) in all.iter().enumerate() {
        let walk = user.walk("app", Ignore::Git).starting_at(Path::new(start));
        let found: Vec<_> = walk.map(|entry| entry.unwrap().relative).collect();
        assert_eq!(found, all[at..].iter().map(PathBuf::from).collect::<Vec<_>>());
    }
}

fn ignore_file() -> impl Strategy<Value = String> {
    let name = select(
        &[
            "a",
            "b",
            "ab",
            "a.x",
            "*",
            "*",
            "**",
            "**",
            "***",
            "?",
            "a*",
            "*b",
            "*.x",
            "*a*",
            "?**b",
            "[ab]",
            "[!a]",
            "[^a-b]*",
            "[]a]",
            "[b-a]",
            "[a-]",
            "[a/]",
            "[[:upper:]]",
            "[[:a]",
            "[a",
            "{a,b}",
            r"\a",
            r"\*",
            "a\\",
            "a ",
            r"a\ ",
            "??",
            "é",
        ][..],
    );
    let line = ("(!|)(/|||)", vec(name, 1..4), "(/|||)(\r|||)")
        .prop_map(|(start, names, end)| format!("{start}{}{end}\n", names.join("/")));
    vec(line, 0..5).prop_map(|lines| lines.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    #[test]
    fn any_tree_is_walked_as_git_lists_it(
        files in vec((vec(select(&["a", "b", "ab", "a.x", "A", "a ", "{a,b}", "*", "é"][..]), 1..5), 0..6), 40),
        lists in vec(ignore_file(), 5),
    ) {
        let (user, _home) = User::new();
        let app = user.home.join("app");
        let put = |name: &str, text: &str| {
            let path = app.join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).is_ok()
        };
        let places =
            [".gitignore", "a/.gitignore", "b/a/.gitignore", ".git/info/exclude", "../.config/git/ignore"];
        for (name, text) in places.iter().zip(&lists) {
            assert!(put(name, text));
        }
        let mut tracked = String::new();
        for (names, luck) in files {
            if put(&names.join("/"), "") && luck == 0 {
                tracked += &format!(" '{}'", names.join("/"));
            }
        }
        user.sh("app", &format!("git update-index --add -- {tracked}"));
        prop_assert_eq!(user.walks("app", Ignore::Git), user.asks_git("app"));
    }
}
