//! Manifests mean to `inject` and `check` what they mean to kubectl. The expected values are those
//! that kubectl 1.34 reads.

use serde_json::{Value, json};

use super::{parsed, run};

const POD: &str = "apiVersion: v1\nkind: Pod\nspec: { containers: [{ name: app }] }\n";
const POLICY: &str = "apiVersion: nearside.io/v1\nkind: ServicePolicy\n";

/// How the value `yaml` is written after injection, and the same after removal.
fn rewritten(yaml: &str) -> String {
    let own = |text: &str| {
        text.split_once("\nown:").unwrap().1.split("\nmetadata:").next().unwrap().trim().to_owned()
    };
    let injected = run("inject", &format!("{POD}own: {yaml}")).unwrap().0;
    assert_eq!(own(&run("inject --remove", &injected).unwrap().0), own(&injected), "{yaml}");
    own(&injected)
}

/// Compares text, because another YAML parser would not read it as kubectl does.
fn assert_rewritten(cases: &[(&str, &str)]) {
    for (written, expected) in cases {
        assert_eq!(rewritten(written), *expected, "{written}");
    }
}

fn check(text: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    run(&format!("check {}", file.path().display()), "").map(|(output, _)| output)
}

#[test]
fn text_that_only_looks_like_another_type_stays_text() {
    for text in [
        "12e4567",
        "-1e999",
        "0x1ffffffffffffffff",
        "1:30",
        "2024-01-31",
        "2001-12-14T21:59:43Z",
        "tRue",
        "oN",
        "nULL",
        ".iNf",
        "-.nan",
        "._5",
        "+0xffffffffffffffff",
        "<<",
    ] {
        assert_eq!(rewritten(text), format!("\"{text}\""));
    }
}

#[test]
fn numbers_booleans_and_nulls_are_kubectls() {
    assert_rewritten(&[
        ("-0440", "-288"),
        ("0_7", "7"),
        ("089", "89"),
        ("0X_1f", "31"),
        ("0o17", "15"),
        ("0b-11", "-3"),
        ("+1__0_", "10"),
        ("1_0.5", "10.5"),
        (".5_5", "0.55"),
        ("1e3", "1000"),
        ("1e-999", "0"),
        ("-9223372036854775808", "-9223372036854775808"),
        ("18446744073709551615", "18446744073709551615"),
        ("100000000000000000000", "1e+20"),
        ("[y, N, On, OFF, Null, ~]", "- true\n- false\n- true\n- false\n- null\n- null"),
    ]);
}

#[test]
fn a_whole_float_counts_as_an_integer() {
    let pod = POD.replace("spec: {", "spec: { terminationGracePeriodSeconds: 100.0,");
    let injected = parsed(&run("inject", &pod).unwrap().0);
    assert_eq!(injected["spec"]["terminationGracePeriodSeconds"], 100 + 25);
}

#[test]
fn tags_and_block_scalars_are_kubectls() {
    assert_rewritten(&[
        ("!!str 010", "\"010\""),
        ("!!str", "\"\""),
        ("!!int '010'", "8"),
        ("!!float 1", "1"),
        ("!!bool 'y'", "true"),
        ("! 1", "\"1\""),
        ("!mine 1", "\"1\""),
        ("!!binary |\n  aG\n  k=", "hi"),
        ("!!binary 4oI=", "\"\u{fffd}\u{fffd}\""),
        ("|-\n  12\n", "\"12\""),
        ("|+\n  a\n  ", r#""a\n\n""#),
        (">\n  a\n  b", r#""a b\n""#),
        ("'a\u{85} b'", "a b"),
    ]);
}

#[test]
fn keys_become_text_after_they_are_resolved() {
    assert_rewritten(&[
        ("{ on: 1 }", "\"true\": 1"),
        ("{ 010: 1 }", "\"8\": 1"),
        ("{ 1.10: 1 }", "\"1.1\": 1"),
        ("{ 1234567.89: 1 }", "\"1.2345679e+06\": 1"),
        ("{ 12e4567: 1 }", "\"12e4567\": 1"),
        ("{ '<<': { a: 1 } }", "\"<<\":\n    a: 1"),
    ]);
    let long = "k".repeat(2000);
    assert_eq!(rewritten(&format!("\n  ? {long}\n  : 1")), format!("? {long}\n  : 1"));
}

#[test]
fn merges_and_repeated_keys_apply_in_order() {
    for (yaml, expected) in [
        ("{ a: 1, <<: { a: 2 } }", json!({ "a": 2 })),
        ("{ <<: { a: 2 }, a: 1 }", json!({ "a": 1 })),
        ("{ <<: [{ a: 1 }, { a: 2, b: 2 }] }", json!({ "a": 1, "b": 2 })),
        ("{ <<: { a: 1 }, <<: { a: 2 } }", json!({ "a": 2 })),
        ("{ a: &m { b: 1 }, c: { b: 2, <<: *m } }", json!({ "a": { "b": 1 }, "c": { "b": 1 } })),
        ("{ a: { b: 1 }, a: { c: 2 } }", json!({ "a": { "c": 2 } })),
    ] {
        assert_eq!(parsed(&format!("  {}", rewritten(yaml))), expected, "{yaml}");
    }
}

#[test]
fn strings_are_quoted_where_kubectl_would_read_something_else() {
    for text in
        ["y", "0_7", "0X1f", "0b-1", "1_0.5", "1e3", "~", "- a", "a: b", "a #b", "a:", "---"]
    {
        let quoted = format!("\"{text}\"");
        assert_eq!(rewritten(&format!("{{ {quoted}: {quoted} }}")), format!("{quoted}: {quoted}"));
    }
    let escaped = r#""\u0000\u007F\u0085\u2028\uFEFF\t\\\"""#;
    assert_eq!(rewritten(escaped), escaped);
}

#[test]
fn json_objects_in_a_row_are_each_injected() {
    let other = json!({ "apiVersion": "v1", "kind": "ConfigMap", "data": { "a": "0_7" } });
    let objects = [parsed(POD), other, parsed(POD)];
    let injected = run("inject", &objects.each_ref().map(Value::to_string).join("\n")).unwrap().0;
    assert_eq!(injected.matches("restartPolicy: Always").count(), 2);

    let removed = run("inject --remove", &injected).unwrap().0;
    assert_eq!(removed.split("---\n").map(parsed).collect::<Vec<_>>(), objects);
}

#[test]
fn what_has_no_sure_meaning_is_refused_with_its_line() {
    let aliases = |width: usize, count: usize| {
        let list = |at| format!("&a{} [{}]", at + 1, format!("*a{at},").repeat(width));
        format!("[&a0 a, {}]", (0..count).map(list).collect::<Vec<_>>().join(", "))
    };
    for (yaml, words) in [
        (".inf", "cannot hold `.inf`"),
        ("!!int a", "not a valid `!!int`"),
        ("{ ~: 1 }", "a key is null"),
        ("{{ .Values.a }}", "render a Helm template first"),
        ("{ <<: 1 }", "not a mapping"),
        ("[é, app:, b]", "is ambiguous"),
        ("[?a]", "is ambiguous"),
        ("'a\u{2028} b'", "U+2028"),
        ("&a [*a]", "inside its own anchor"),
        (&("[".repeat(200) + &"]".repeat(200)), "128 levels"),
        (&aliases(1, 200), "128 levels"),
        (&aliases(10, 12), "128 MiB"),
    ] {
        let refusal = run("inject", &format!("a: 1\n---\n{POD}own: {yaml}")).unwrap_err();
        assert!(refusal.contains("line 6: ") && refusal.contains(words), "{refusal}");
    }
}

#[test]
fn check_judges_the_policy_that_kubectl_would_send() {
    let labelled = format!("{POLICY}metadata: {{ name: a, labels: {{ commit: 12e4567 }} }}\n");
    assert!(check(&format!("{labelled}spec: {{ send_context: y }}")).unwrap().contains("is valid"));
    let refusal = check(&format!("{labelled}spec: {{ timeout: soon }}")).unwrap_err();
    assert!(refusal.contains("ServicePolicy \"a\": spec.timeout"), "{refusal}");

    let merged = |own, merged| {
        check(&format!("{POLICY}spec: {{ timeout: {own}, <<: {{ timeout: {merged} }} }}"))
    };
    assert!(merged("soon", "1s").is_ok());
    assert!(merged("1s", "soon").unwrap_err().contains("soon"));

    let repeated = check(&format!("{POLICY}spec: {{ timeout: 1s, timeout: 2s }}"));
    assert!(repeated.unwrap_err().contains("give each key once"));
}
