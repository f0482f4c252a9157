//! `eip cp`, held against `cp`.

use crate::rig::*;

#[test]
fn a_file_is_copied_as_cp_copies_it() {
    let script = r#"umask 022
        for mode in 600 666 755 444; do echo $mode > $mode; chmod $mode $mode; done
        truncate -s 8M holes; echo end >> holes; truncate -s 12M holes
        for name in kept linked aimed; do echo new > $name; chmod 755 $name; done
        files='600 666 755 444 holes kept linked aimed'
        for way in real up down within; do
            mkdir $way
            (cd $way; echo older | tee kept linked > target; chmod 640 kept; ln linked twin; ln -s target aimed)
        done
        cp $files real; eip cp $files :up
        eip cp $(printf ':%s ' $files) down; eip cp $(printf ':%s ' $files) :within
        list() { (cd $1; find . -mindepth 1 -printf '%p %y %m %n %s %b\n' | sort; cksum *); }
        for way in up down within; do diff <(list real) <(list $way); done"#;
    assert_eq!(Folder::new().ok(script), "");
}

#[test]
fn one_source_that_fails_stops_no_other() {
    let folder = Folder::new();
    folder.ok("mkdir there sub; echo a > a; echo b > b; echo other > sub/a");
    folder.fails("eip cp a b :c", 2, "cannot take several sources");
    let (code, _, said) = folder.run("eip cp a absent sub sub/a b :there");
    let expected = "eip: cannot read \"absent\": No such file or directory\n\
                    eip: \"sub\" is a folder; add -r\n\
                    eip: \"sub/a\" would overwrite the \"a\" that was just copied\n";
    assert_eq!((code, &*said), (2, expected));
    assert_eq!(folder.ok("cat there/*"), "a\nb\n");
    assert!(!folder.run("eip cp :absent c; eip cp :a no/c").2.contains("os error"));
}

#[test]
fn a_tilde_is_the_home_folder_there() {
    let script = r#"mkdir home d; export HOME=$PWD/home; echo hi > f; touch d/g
        eip cp f ':~'; eip cp -r d ':~/'; eip cp ':~/f' -; eip cat '~/f'; eip ls '~'
        eip find g '~/d' | sed "s|$HOME|H|"; eip grep hi '~' | sed "s|$HOME|H|"; eip run --cwd '~/d' ls; ls"#;
    assert_eq!(Folder::new().ok(script), "hi\nhi\nd/\nf\nH/d/g\nH/f:1:hi\ng\nd\nf\nhome\n");
}

#[test]
fn a_folder_is_copied_as_cp_copies_it() {
    let script = r#"umask 022; mkdir -p src/{a,a-b,old,$'d\xe9'}; cd src
        echo new | tee a/f a-b/f kept linked $'d\xe9/caf\xe9' > key; chmod 600 key; chmod 555 a; ln -s ./a//f link
        truncate -s 1M holes; for n in $(seq 30); do echo data >> holes; truncate -s +1M holes; done; cd ..
        for way in real up down; do
            mkdir -m 700 $way $way/old
            (cd $way; echo older | tee kept > linked; chmod 640 kept; ln linked twin)
        done
        cp -r src/. real; eip cp -r src/. :up; eip cp -r :src/. down
        list() { (cd $1; find . -printf '%p %y %m %n %l\n' | sort; find . -type f | sort | xargs cksum); }
        for way in up down; do
            diff -a <(list real) <(list $way)
            test $(stat -c %b $way/holes) -lt 1000; test $(stat -c %Y $way/a) = $(stat -c %Y src/a)
        done; chmod -R u+w ."#;
    assert_eq!(Folder::new().ok(script), "");
}

#[test]
fn what_a_folder_copy_skips_is_named() {
    let folder = Folder::new();
    folder.ok("mkdir src; touch src/f; mkfifo src/pipe");
    folder.fails("eip cp -r src :up", 2, "skipped \"src/pipe\": it is a named pipe");
    folder.fails("eip cp -r :src down", 2, "skipped \":src/pipe\": it is a named pipe");
    assert_eq!(folder.ok("ls up; ls down"), "f\nf\n");
}

/// The signal comes once the first of two files is in place, and so while the second is written.
#[test]
fn an_interrupted_folder_copy_leaves_only_whole_files() {
    let script = r#"set -m; exec 2> /dev/null; mkdir src; touch src/a; yes | head -c 60M > src/b || true
        for signal in INT KILL; do for sides in 'src :got' ':src got'; do
            rm -rf got; eip cp -r $sides & until [ -e got/a ] || ! kill -0 $!; do :; done
            kill -$signal $! || true; wait $! || true
            [ "$(ls -A got)" = a ] || diff -r src got
        done; done"#;
    assert_eq!(Folder::new().ok(script), "");
}
