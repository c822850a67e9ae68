use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Cli, Done, print};

/// Print a script that completes these commands in a shell
#[derive(Args)]
#[command(after_help = "Examples:
  nearside completions bash > ~/.local/share/bash-completion/completions/nearside
  nearside completions fish > ~/.config/fish/completions/nearside.fish")]
pub struct CompletionsCommand {
    shell: Shell,
}

impl CompletionsCommand {
    pub fn execute(self) -> Done {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "nearside", &mut script);
        print(String::from_utf8_lossy(&script).trim_end())
    }
}
