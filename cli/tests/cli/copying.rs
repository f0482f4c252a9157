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
