use proptest::prelude::*;
use serde_json::json;

use super::*;

fn parts(key: &str) -> Vec<&str> {
    key.split('/').collect()
}

#[test]
fn a_key_joins_the_form_that_its_table_has() {
    for (before, key, after) in [
        ("", "a", "a = 1\n"),
        ("a  =  'x'  # why\n", "a", "a  =  1  # why\n"),
        ("a = 0x1\n", "a", "a = 0x1\n"),
        ("# licence\n\n[t]\n", "a", "# licence\na = 1\n\n[t]\n"),
        ("# of t\n[t]\n", "a", "a = 1\n# of t\n[t]\n"),
        (
            "[ 't' ]\n  b = 2\n[\"t\".u]\n",
            "t/a",
            "[ 't' ]\n  b = 2\n  a = 1\n[\"t\".u]\n",
        ),
        ("t.b = 2\nc = 3\n", "t/a", "t.b = 2\nc = 3\nt.a = 1\n"),
        ("t = { b = 2 }\n", "t/u/a", "t = { b = 2, u = { a = 1 } }\n"),
        ("t = { u.b = 2 }\n", "t/u/a", "t = { u.b = 2, u.a = 1 }\n"),
        ("[t.u]\n", "t/a", "[t.u]\n\n[t]\na = 1\n"),
        (
            "\u{feff}b = 2\r\nc = 3",
            "x.y/a",
            "\u{feff}b = 2\r\nc = 3\r\n\r\n[\"x.y\"]\r\na = 1",
        ),
    ] {
        let mut editor = Editor::parse(before).unwrap();
        editor.set(&parts(key), &json!(1)).unwrap();
        assert_eq!(editor.to_string(), after);
    }
}

#[test]
fn removing_leaves_the_neighbours_and_comment_lines() {
    for (before, key, after) in [
        (
            "# why\na = [\n 1,\n] # this\nb = 2\n",
            "a",
            "# why\nb = 2\n",
        ),
        ("t = { a = 1, b = 2 }\n", "t/a", "t = { b = 2 }\n"),
        ("t = { a = 1 }\n", "t/a", "t = {}\n"),
        ("[s]\n\n[t]\na = 1\n[u]\n[t.v]\nb = 2\n", "t", "[s]\n[u]\n"),
        (
            "[s]\n[[t.l]]\na = 1\n[[t.l]]\na = 2\n[t.l.m]\nb = 1\n",
            "t",
            "[s]\n",
        ),
    ] {
        let mut editor = Editor::parse(before).unwrap();
        editor.remove(&parts(key)).unwrap();
        assert_eq!(editor.to_string(), after);
    }
}

#[test]
fn a_list_keeps_its_layout_when_it_grows() {
    let mut editor = Editor::parse("l = [\n  'a', # first\n]\nm = []\n").unwrap();
    for key in ["l", "m", "n"] {
        editor.push(&[key], &json!("\u{1b}\u{7f}")).unwrap();
    }
    let new = r#""\u001b\u007f""#;
    assert_eq!(
        editor.to_string(),
        format!("l = [\n  'a', {new}, # first\n]\nm = [{new}]\nn = [{new}]\n")
    );
}

#[test]
fn errors_name_the_line_or_the_key_and_change_nothing() {
    let problem = Editor::parse("a = 1\r\n\r\nb = \r\n").unwrap_err();
    assert!(
        problem.cause.starts_with("line 3 is not valid TOML"),
        "{problem}"
    );
    let mut editor = Editor::parse("a = 1\n").unwrap();
    let problem = editor.set(&["a", "b"], &json!(2)).unwrap_err();
    assert!(problem.cause.starts_with("cannot set a.b"), "{problem}");
    assert_eq!(editor.to_string(), "a = 1\n");
}

const LINES: [&str; 16] = [
    "",
    "# [a]",
    "[a]",
    " [ 'a' . b ] # c",
    "[\"b\"]",
    "[b.a.b]",
    "[[l]]",
    "x = 1.50",
    "a.x = 1979-05-27 07:32:00",
    "b.a.x = 0x10",
    "a = { b = { x = 1 } }",
    "b = {a.x=1,y=[{}]}",
    "y = '''\n[a]\n'''",
    "\tz = [\n1, # ]\n]",
    "'q r' = \"#\"",
    "b = {}",
];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_new_key_changes_nothing_else_and_can_be_taken_out(
        lines in prop::collection::vec(prop::sample::select(&LINES[..]), 0..7),
        newline in prop::sample::select(&["\n", "\r\n"][..]),
        mut key in prop::collection::vec(prop::sample::select(&["a", "b"][..]), 0..4),
        value in ".*",
    ) {
        let before = lines.join(newline);
        let Ok(original) = Editor::parse(&before) else { return Ok(()) };
        key.push("new key");
        let mut expected = original.values().clone();
        *key.iter().fold(&mut expected, |table, part| &mut table[part]) = json!(value);

        let mut editor = original.clone();
        editor.set(&key, &json!(value)).unwrap();
        let mut editor = Editor::parse(&editor.to_string()).unwrap();
        prop_assert_eq!(editor.values(), &expected);

        editor.remove(&key).unwrap();
        for table in (1..key.len()).rev().map(|length| &key[..length]) {
            if !original.declares(table) {
                editor.prune(table).unwrap();
            }
        }
        prop_assert_eq!(editor.to_string(), before);
    }
}
