//! `nearside check`: files as people save them work, and mistakes are named and placed.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::nearside;

/// Checks `nearside.yaml` among these files: the config as understood, or the error.
fn check_files(files: &[(&str, &[u8])]) -> Result<Value, String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    let mut command = nearside();
    command.args(["check", "--print", "nearside.yaml"]).current_dir(&directory);
    let output =
        command.env("TEST_PORT", "8080").env("TEST_SLY", "a\nworkers: 9").output().unwrap();
    match output.status.code() {
        Some(0) if output.stdout.ends_with(b"Policy\n") => Ok(Value::Null),
        Some(0) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

fn check(yaml: &str) -> Result<Value, String> {
    let config = format!("version: 1\n{yaml}");
    check_files(&[("nearside.yaml", config.as_bytes()), ("mesh.key", &[b'k'; 32])])
}

#[test]
fn an_error_says_where_why_and_what_to_do() {
    let error =
        check("services:\n  a:\n    routes:\n      - match: /a\n        cache: { tll: 5s }");

    let expected = "  × unknown key `tll`
   ╭─[nearside.yaml:6:18]
 5 │       - match: /a
 6 │         cache: { tll: 5s }
   ·                  ───
   ╰────
  help: did you mean `ttl`?
";
    assert_eq!(error.unwrap_err(), expected);
}

#[test]
fn each_mistake_is_named_on_its_line() {
    for (yaml, line, cause) in [
        ("name: é\ndrain: { delay: 5 }", 3, "`5` has no unit"),
        ("workers: 0", 2, "nonzero"),
        ("workers: two", 2, "`two` is not a whole number"),
        ("name:", 2, "expected a single value, found nothing"),
        ("name: a\nname: b", 3, "duplicate"),
        ("drain:\n\tdelay: 1s", 3, "not tabs"),
        ("name: a\n---\nname: b", 4, "more than one YAML document"),
        ("name: ${TEST_UNSET}", 2, "`TEST_UNSET` is not set"),
        ("name: ${TEST_SLY}", 2, "is not a valid name"),
        ("outbound: { unlisted: denny }", 2, "did you mean `deny`?"),
        ("outbound: { listen: 6471 }", 2, "write `127.0.0.1:6471`"),
        ("context: { keys: [{ file: none.key }] }", 2, "cannot read the secret none.key"),
        ("context: { keys: [{ env: TEST_PORT }] }", 2, "needs at least 32"),
        ("services:\n  a: { send_context: true }", 3, "needs a `context` section"),
        ("inbound:\n  limits: { name: a, rate: 1/s, scope: mesh }", 3, "needs a Redis"),
        ("inbound:\n  limits: { name: a }", 3, "limits nothing"),
        ("inbound:\n  limits:\n    plans: { pro: { rat: 1/s } }", 4, "did you mean `rate`?"),
        ("inbound:\n  limits:\n    plans: { pro: 5/s }", 4, "or `unlimited`"),
        ("inbound:\n  deny: [{ name: a }]", 3, "no condition"),
        ("caller:\n  user: { claim: sub }", 3, "how tokens are verified"),
        ("caller:\n  jwt: { jwks: mesh.key }", 3, "not a JWK Set"),
        ("cluster: { redis: 'localhost:6379' }", 2, "not a Redis URL"),
        ("cluster: { redis: 'redis://u:a/b#c@h' }", 2, "redis://*******@h"),
        ("inbound:\n  routes: { match: /a, events: { max_queue: 1GiB } }", 3, "of all queues"),
        ("tls: { cert: mesh.key, key: mesh.key, ca: mesh.key }", 2, "holds no valid certificate"),
        ("services:\n  a: { identity: 'spiffe://a/b' }", 3, "no identity of its own"),
        ("services:\n  a: { identity: users }", 3, "is not a SPIFFE ID"),
        ("services:\n  a: { balance: { hash: custmer } }", 3, "did you mean `customer`?"),
        ("services:\n  a: { tls: {}, endpoints: ['b:1', 'c:1'] }", 3, "add `server_name`"),
        ("inbound:\n  ports:\n    - listen: ':1'", 4, "`app` is missing"),
        ("inbound:\n  ports:\n    - { listen: ':80', app: 'localhost:80' }", 4, "sidecar's own"),
        ("admin: { probes: '[::]:9' }\noutbound: { listen: 'localhost:9' }", 3, "already used"),
        ("inbound:\n  limits:\n    - { name: a, per: [user], rate: 1/s }", 4, "names its user"),
        ("services:\n  a: { hosts: [b] }\n  B: {}", 3, "already means the service `B`"),
        ("services:\n  a: { listen: ':7001' }", 3, "give the service `endpoints`"),
        ("services:\n  a: { hosts: ['b:80'] }", 3, "is not a host name"),
        ("services:\n  a:\n    routes: [{ match: GET /a/{id} }]", 4, "put quotes"),
        (
            "services:\n  a:\n    routes: [{ match: PUT /a, cache: { ttl: 1s } }]",
            4,
            "only answers to GET",
        ),
    ] {
        let error = check(yaml).unwrap_err();
        assert!(error.contains(cause), "{yaml}\n{error}");
        assert!(error.contains(&format!("nearside.yaml:{line}:")), "{yaml}\n{error}");
    }
}

#[test]
fn a_bulk_call_that_could_give_wrong_answers_is_refused() {
    for (pattern, batch, cause) in [
        ("/u/{id}", "request: GET /u", "exactly one place"),
        ("/u/{id}", "request: POST /u, body: { ids: {ids} }", "in quotes"),
        ("/u/{id}", "request: 'GET /u?i={ids}', body: {}", "a GET has no body"),
        ("/u/{id}", "request: 'GET /{org}/u?i={ids}'", "cannot fill"),
        ("/u/{id}', '/u/{id}/more", "request: 'GET /u?i={ids}'", "several kinds of lookup"),
        ("/u/{id}/**", "request: 'GET /u?i={ids}'", "does not name one item"),
        ("/{org}/u/{id}", "request: 'GET /u?i={ids}'", "which part of the path"),
        ("/{org}/u/{id}", "request: 'GET /u?i={ids}', id: { from: id }", "leaves out `{org}`"),
        ("/u/{id}", "request: 'GET /u?i={ids}', response: { items: data }", "not a JSON pointer"),
        ("/u/{id}", "request: 'GET /u?i={ids}', response: { wrap: { a: 1 } }", "the item needs"),
        ("/u/{id}", "request: 'GET /u?i={ids}', window: 0s", "out of range"),
    ] {
        let route = format!("{{ match: ['{pattern}'], batch: {{ {batch} }} }}");
        let error = check(&format!("services: {{ a: {{ routes: [{route}] }} }}")).unwrap_err();
        assert!(error.contains(cause), "{route}\n{error}");
    }
}

#[test]
fn only_the_version_is_required_and_another_is_refused_first() {
    let file = |text: &str| check_files(&[("nearside.yaml", text.as_bytes())]);
    assert_eq!(file("version: 1").unwrap()["cache"]["max_size"], "32MiB");
    assert!(file("# nothing yet").unwrap_err().contains("add `version: 1`"));
    assert!(file("name: a").unwrap_err().contains("add `version: 1`"));
    assert!(file("novelty: 1\nversion: 2").unwrap_err().contains("unknown config version `2`"));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let text = "# Tõnu's\nversion: 1\ndrain:\n  delay: 1s\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let saved: [Vec<u8>; 5] = [
        windows.clone().into(),
        text.replace('\n', "\r").into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(text, u16::to_le_bytes),
    ];
    for bytes in saved {
        assert_eq!(check_files(&[("nearside.yaml", &bytes)]).unwrap()["drain"]["delay"], "1s");
    }
    let latin1 = check_files(&[("nearside.yaml", b"version: 1\n# T\xf5nu")]);
    assert!(latin1.unwrap_err().contains("line 2 is not UTF-8"));
}

#[test]
fn values_mean_what_their_key_needs() {
    let config = check(
        "name: 007\nworkers: '2'\ncache: { max_size: 32Mi }\noutbound:\n\
         inbound:\n  ports:\n    - listen: localhost:${TEST_UNSET:-6470}\n      app: http://localhost:${TEST_PORT}/\n\
         \x20 limits: { name: no, rate: 600/min, burst: \"40\" }",
    );
    let config = config.unwrap();
    assert_eq!((&config["name"], &config["workers"]), (&json!("007"), &json!(2)));
    assert_eq!(config["outbound"]["listen"], "127.0.0.1:6471");
    assert_eq!(config["inbound"]["ports"][0]["listen"], "127.0.0.1:6470");
    assert_eq!(config["inbound"]["ports"][0]["app"], "localhost:8080");
    let limit = &config["inbound"]["limits"][0];
    assert_eq!(json!([limit["name"], limit["rate"], limit["burst"]]), json!(["no", "600/m", 40]));
}

#[test]
fn anchors_and_merges_work() {
    let config = check(
        "x-common: &common { timeout: 1s, endpoints: ['a:1'] }\nx-count: &count 2\nworkers: *count\n\
         services:\n  a: *common\n  b: { <<: *common, timeout: 2s }",
    );
    let config = config.unwrap();
    assert_eq!(config["workers"], 2);
    assert_eq!(config["services"]["a"], json!({ "endpoints": ["a:1"], "timeout": "1s" }));
    assert_eq!(config["services"]["b"], json!({ "endpoints": ["a:1"], "timeout": "2s" }));
}

#[test]
fn hostile_files_are_refused() {
    let mut bomb = String::from("x-0: &a0 [a, a, a, a, a, a, a, a, a]\n");
    for level in 1..12 {
        writeln!(bomb, "x-{level}: &a{level} [{}]", format!("*a{},", level - 1).repeat(9)).unwrap();
    }
    assert!(check(&bomb).unwrap_err().contains("aliases"));
    assert!(
        check(&format!("x-a: {}", "[".repeat(100_000))).unwrap_err().contains("nested too deeply")
    );
    assert!(check(&"# filler\n".repeat(300_000)).unwrap_err().contains("larger than 2 MiB"));
}

#[test]
fn includes_add_services_with_paths_relative_to_their_own_file() {
    let main = ("nearside.yaml", &b"version: 1\ninclude: [d/*.yaml]\nservices: { a: {} }"[..]);
    let with =
        |text: &str| check_files(&[main, ("d/b.yaml", text.as_bytes()), ("d/.swap.yaml", b"{")]);

    let config = with("services: { b: { endpoints: ['unix:b.sock'] } }").unwrap();
    assert_eq!(config["services"], json!({ "a": {}, "b": { "endpoints": ["unix:d/b.sock"] } }));

    let twice = with("services:\n  a: {}").unwrap_err();
    assert!(
        twice.contains("already given in nearside.yaml") && twice.contains("d/b.yaml:2:3"),
        "{twice}"
    );
    assert!(with("services:\n  b:\n    listen: ':1'").unwrap_err().contains("d/b.yaml:3:13"));
    assert!(check("include: missing.yaml").unwrap_err().contains("missing.yaml: cannot read"));
}

#[test]
fn the_examples_and_the_samples_in_the_docs_are_valid() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = |directory: &str, extension: &'static str| {
        let paths = fs::read_dir(root.join(directory)).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(move |path| path.extension().is_some_and(|own| own == extension))
    };
    for example in files("config", "yaml") {
        let output = nearside().arg("check").arg(&example).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    for page in files("docs", "md").chain(files("", "md")) {
        for block in fs::read_to_string(&page).unwrap().split("```yaml\n").skip(1) {
            let sample = block.split("```").next().unwrap();
            // `docs.rs` runs those that name their file.
            if sample.starts_with("# ") && sample.lines().next().unwrap().contains(".yaml") {
                continue;
            }
            if let Err(error) = check(sample.trim_start_matches("version: 1\n")) {
                panic!("{}:\n{error}", page.display());
            }
        }
    }
}

#[test]
fn the_schema_file_is_current() {
    let printed = nearside().arg("schema").output().unwrap().stdout;
    let saved = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("config/schema.json")).unwrap();
    assert!(printed == saved, "run `nearside schema > config/schema.json`");
}

#[test]
fn an_allow_list_that_could_mean_something_else_is_refused_and_an_idle_entry_is_warned_of() {
    for (inbound, cause) in [
        ("allow: { ports: 80 }", "`from` is missing"),
        ("allow: { from: [] }", "`from` is empty"),
        ("allow: { from: anyone, ports: [] }", "`ports` is empty"),
        ("allow: { from: anyone, match: }", "`match` is empty"),
        ("allow: { from: mesh }", "no peer has an identity"),
        ("allow_mode: observe", "there is no `allow` here"),
        ("deny: { from: anyone }", "only for `allow`"),
        ("refusals: { allow_origins: shop.example }", "is not an origin"),
        ("refusals: { allow_origins: 'https://*shop.example' }", "is not an origin"),
    ] {
        let refusal = check(&format!("inbound: {{ {inbound} }}")).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(check("inbound:\n  allow:\n").unwrap()["inbound"]["allow"], json!([]));

    let file = tempfile::NamedTempFile::new().unwrap();
    let inbound = "{ ports: { listen: ':6470', app: 'localhost:8080' }, allow: { from: anyone, ports: 6470 } }";
    fs::write(&file, format!("version: 1\ninbound: {inbound}")).unwrap();
    let warning = nearside().arg("check").arg(file.path()).output().unwrap().stderr;
    assert!(String::from_utf8(warning).unwrap().contains("names port 6470"));
}
