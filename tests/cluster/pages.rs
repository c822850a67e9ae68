//! Runs the shell blocks of a page in docs/, as a reader would.

use std::path::Path;

use tempfile::TempDir;

use crate::support::{image, run, try_run};

/// A line that ends so is run until its output has the text that follows.
const EXPECTATION: &str = "# prints: ";
const PRELUDE: &str = r#"set -e
docker() { :; }
expect() {
    for _ in $(seq 120); do
        said=$(eval "$1" 2>&1) && [[ $said == *"$2"* ]] && return
        sleep 0.5
    done
    echo "$1 printed: $said" && exit 1
}
"#;

/// With a copy of `deploy` in which the images are the tests' own.
pub struct Page {
    blocks: Vec<String>,
    pub directory: TempDir,
}

impl Page {
    pub fn new(text: &str) -> Self {
        let (root, directory) = (env!("CARGO_MANIFEST_DIR"), tempfile::tempdir().unwrap());
        run(&format!("cp -r {root}/deploy {}", directory.path().display()));
        let files = |name| std::fs::read_dir(directory.path().join(name)).unwrap();
        for file in ["deploy/examples", "deploy/demo"].into_iter().flat_map(files) {
            let path = file.unwrap().path();
            std::fs::write(&path, with_test_images(&std::fs::read_to_string(&path).unwrap()))
                .unwrap();
        }
        let blocks = text.split("```sh\n").skip(1).filter_map(|block| block.split("```").next());
        Self { blocks: blocks.map(with_test_images).collect(), directory }
    }

    pub fn run_all(&self) {
        run_in(self.directory.path(), &self.blocks.concat());
    }

    pub fn run_next(&mut self) {
        run_in(self.directory.path(), &self.blocks.remove(0));
    }

    pub fn is_done(&self) -> bool {
        self.blocks.is_empty()
    }
}

fn with_test_images(text: &str) -> String {
    text.replace("nearside:0.2.0", &image("NEARSIDE_IMAGE"))
        .replace("nearside:0.1.0", &image("NEARSIDE_RELEASED_IMAGE"))
        .replace("nginx:1.27", &image("NEARSIDE_NGINX_IMAGE"))
        .replace("firewall:1", &image("NEARSIDE_FIREWALL_IMAGE"))
        .replace("redis:7.0", &image("NEARSIDE_REDIS_IMAGE"))
}

fn run_in(directory: &Path, commands: &str) {
    let quoted = |text: &str| format!("'{}'", text.trim().replace('\'', r"'\''"));
    let line = |line: &str| match line.split_once(EXPECTATION) {
        Some((command, text)) => format!("expect {} {}\n", quoted(command), quoted(text)),
        None => format!("{line}\n"),
    };
    let commands: String = commands.lines().map(line).collect();
    let script = directory.join("page.sh");
    std::fs::write(
        &script,
        format!(
            "{PRELUDE}nearside() {{ {} \"$@\"; }}\ncd {}\n{commands}",
            crate::support::binary(),
            directory.display()
        ),
    )
    .unwrap();
    try_run(&format!("bash {}", script.display()), "").unwrap_or_else(|said| panic!("{said}"));
}
