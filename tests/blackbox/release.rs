//! What a release promises: old files stay readable, and the layout is as the docs say.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::nearside;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn output(arguments: &str) -> String {
    let output = nearside()
        .args(arguments.split(' '))
        .current_dir(format!("{ROOT}/tests/fixtures/v1"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A later version may add keys.
fn is_part_of(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(keys), _) => keys.iter().all(|(key, value)| is_part_of(value, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_part_of(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn a_config_and_a_policy_of_version_1_mean_what_they_did() {
    let understood = serde_json::from_str(&output("check --print config.yaml")).unwrap();
    let then = serde_json::from_str(include_str!("../fixtures/v1/config.json")).unwrap();
    assert!(is_part_of(&then, &understood), "{understood:#}");
    assert!(output("check policy.yaml").contains("is valid: 1 ServicePolicy"));
}

#[test]
fn a_config_and_the_policies_of_version_0_2_mean_what_they_did() {
    let understood = serde_json::from_str(&output("check --print ../0.2.0/config.yaml")).unwrap();
    let then = serde_json::from_str(include_str!("../fixtures/0.2.0/config.json")).unwrap();
    assert!(is_part_of(&then, &understood), "{understood:#}");
    assert!(output("check ../0.2.0/policies.yaml").contains("1 ServicePolicy, 1 WorkloadPolicy"));
}

#[test]
fn each_versions_injection_can_be_undone() {
    let read = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap();
    for version in ["0.1.0", "0.2.0"] {
        let undone = output(&format!("inject --remove ../{version}/injected.yaml"));
        assert_eq!(read(&undone), read(include_str!("../fixtures/0.1.0/pod.yaml")));
    }
}

#[test]
fn every_command_has_examples_and_is_completed_in_the_shell() {
    let (help, completions) = (output("--help"), output("completions bash"));
    let listed = help
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .lines()
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|command| *command != "help").collect();
    assert!(commands.len() > 10);
    for command in commands {
        assert!(
            output(&format!("{command} --help")).contains(&format!("  nearside {command}")),
            "{command}"
        );
        assert!(completions.contains(&format!("nearside,{command})")), "{command}");
    }
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Some(path.with_extension("rs")).filter(|own| own.exists()).into_iter().collect(),
    }
}

/// The groups of modules in lib.rs are the layers, from the top.
#[test]
fn imports_point_down_and_no_feature_imports_another() {
    let module = |line: &'static str| {
        line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';')
    };
    let layers = include_str!("../../src/lib.rs")
        .split("\n\n")
        .map(|group| group.lines().filter_map(module).collect::<Vec<_>>());
    let layers: Vec<_> = layers.filter(|layer| !layer.is_empty()).collect();
    assert!(layers.len() > 8);
    for (depth, name) in layers
        .iter()
        .enumerate()
        .flat_map(|(depth, layer)| layer.iter().map(move |name| (depth, name)))
    {
        for file in sources(&Path::new(ROOT).join("src").join(name)) {
            let text = std::fs::read_to_string(&file).unwrap();
            let paths =
                text.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
                    Some(list) => list.split('}').next().unwrap().split(',').collect(),
                    None => vec![rest],
                });
            for used in paths
                .filter_map(|path| path.trim().split(|sign: char| !sign.is_alphanumeric()).next())
            {
                if used.is_empty() {
                    continue;
                }
                let is_below = layers[depth + 1..].iter().any(|layer| layer.contains(&used));
                assert!(used == *name || is_below, "{} imports {used}", file.display());
            }
        }
    }
}

/// The config's own sections are left out: they are always written as `config::Name`.
#[test]
fn one_name_means_one_type() {
    let mut homes = std::collections::HashMap::new();
    let is_product = |file: &PathBuf| {
        let path = file.strip_prefix(ROOT).unwrap().to_string_lossy();
        !path.contains("tests") && !path.contains("config/schema")
    };
    for file in sources(&Path::new(ROOT).join("src")).into_iter().filter(is_product) {
        for line in std::fs::read_to_string(&file).unwrap().lines() {
            let item = line.strip_prefix("pub").and_then(|rest| rest.split_once(' '));
            let mut words =
                item.map_or(line, |own| own.1).split(|sign: char| !sign.is_alphanumeric());
            if let (Some("struct" | "enum" | "trait" | "type"), Some(name)) =
                (words.next(), words.next())
            {
                let other = homes.insert(name.to_owned(), file.clone());
                assert!(other.is_none(), "{name} is in {} and in {other:?}", file.display());
            }
        }
    }
    assert!(homes.len() > 300);
}

#[test]
fn each_line_of_a_pipeline_names_the_file_of_its_stage() {
    for pipeline in [
        include_str!("../../src/sidecar/inbound.rs"),
        include_str!("../../src/sidecar/outbound.rs"),
    ] {
        assert!(pipeline.lines().count() <= 120);
        let stages =
            pipeline.split(".layer_fn(").skip(1).filter_map(|rest| rest.split_once("::layer)"));
        let files: Vec<_> =
            stages.map(|(module, _)| format!("{ROOT}/src/{}", module.replace("::", "/"))).collect();
        assert!(files.len() > 10);
        for file in files {
            let text = std::fs::read_to_string(format!("{file}.rs"))
                .or_else(|_| std::fs::read_to_string(format!("{file}/mod.rs")));
            assert!(text.is_ok_and(|own| own.contains("pub fn layer(")), "{file}");
        }
    }
}
