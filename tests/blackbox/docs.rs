//! The docs' links lead somewhere, and their commands work. `config.rs` checks their YAML.

use std::path::{Path, PathBuf};

use crate::support::{Program, nearside};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let docs = std::fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|file| file.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|own| own == "md"));
    let at_root =
        ["README", "CONTRIBUTING", "SECURITY"].map(|name| format!("{ROOT}/{name}.md").into());
    pages.chain(at_root).map(|path| {
        let text = std::fs::read_to_string(&path).unwrap();
        (path, text)
    })
}

fn commands(page: &str) -> impl Iterator<Item = &str> {
    let blocks = page.split("```sh\n").skip(1).filter_map(|block| block.split("```").next());
    blocks.flat_map(str::lines).filter_map(|line| line.split(['#', '>', '&']).next()).map(str::trim)
}

fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    kept.chars().filter(|sign| sign.is_alphanumeric() || "-_".contains(*sign)).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for (path, text) in pages() {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(file.exists(), "{link} in {}", path.display());
            let has_heading = || {
                let target = std::fs::read_to_string(&file).unwrap();
                target.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(wanted.is_empty() || has_heading(), "{link} in {}", path.display());
        }
    }
}

#[test]
fn every_command_has_real_flags_and_names_real_files() {
    let mut checked = 0;
    for (_, text) in pages() {
        for command in commands(&text) {
            let of_repository = ["benches/", "config/", "deploy/", "fuzz/", "tests/"];
            for word in command
                .split(' ')
                .filter(|word| of_repository.iter().any(|own| word.starts_with(own)))
                // To kubectl and to us, `deploy/NAME` is a Deployment.
                .filter(|word| {
                    !word.starts_with("deploy/")
                        || word[7..].contains(['/', '.'])
                        || command.starts_with(word)
                })
            {
                assert!(Path::new(ROOT).join(word).exists(), "{command}");
            }
            let ours =
                ["nearside ", "cargo run --release -- "].map(|own| command.strip_prefix(own));
            for arguments in ours.into_iter().flatten() {
                // What comes before it is read first.
                let words =
                    arguments.split_whitespace().take_while(|word| !["|", "2"].contains(word));
                let output = nearside().args(words).arg("--help").output().unwrap();
                assert!(output.status.success(), "{command}");
                checked += 1;
            }
        }
    }
    assert!(checked > 8);
}

/// Every block of these is run, and of the others only the opening example.
const TUTORIALS: [&str; 4] = ["try", "one-app", "adopting", "savings"];
/// For contributors, or only a list of pages or words.
const WITHOUT_EXAMPLE: [&str; 5] = ["README", "architecture", "glossary", "performance", "testing"];

#[tokio::test]
#[ignore = "needs unshare, ip, curl, redis-server, promtool, and python3 with the examples' packages"]
async fn each_page_opens_with_an_example_that_works_as_written() {
    let sources = std::fs::read_dir(format!("{ROOT}/tests/cluster")).unwrap();
    let on_cluster: String =
        sources.filter_map(|file| std::fs::read_to_string(file.unwrap().path()).ok()).collect();
    let manual = pages().filter(|(path, _)| path.parent().unwrap().ends_with("docs"));
    let names = manual.map(|(path, _)| path.file_stem().unwrap().to_str().unwrap().to_owned());
    let mut checked = 0;
    for name in names {
        if WITHOUT_EXAMPLE.contains(&&*name) || on_cluster.contains(&format!("docs/{name}.md\")")) {
            continue;
        }
        let binary = crate::support::binary();
        let blocks = if TUTORIALS.contains(&&*name) { "--all" } else { "" };
        Program::output(&format!("python3 page.py {binary} {ROOT}/docs/{name}.md {blocks}")).await;
        checked += 1;
    }
    assert!(checked > 25);
}
