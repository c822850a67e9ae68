use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::Rect;
use ratatui::widgets::Widget;
use tokio::time::Instant;

use super::{AdminPort, CliError, Done, print};
use crate::admin::{self, Figures, client};
use crate::net;

const EVERY: Duration = Duration::from_secs(1);
const PRINTED_WIDTH: u16 = 110;

/// Watch a running sidecar's routes, latency, saved calls and refusals; q quits
#[derive(Args)]
#[command(
    after_help = "Examples:\n  nearside top\n  kubectl exec -it POD -c nearside -- nearside top"
)]
pub struct TopCommand {
    /// Print one second's figures and exit, as it does when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    port: AdminPort,
}

impl TopCommand {
    pub fn execute(self) -> Done {
        let runtime = net::runtime()?;
        let look = || Ok(runtime.block_on(client::get::<Figures>(&self.port.admin, "/status"))?);
        let first = look()?;
        if self.once || !io::stdout().is_terminal() {
            std::thread::sleep(EVERY);
            return print(printed(&admin::TopView {
                before: &first,
                now: &look()?,
                trouble: None,
                first_row: 0,
            }));
        }
        let watched = watch(&mut ratatui::try_init()?, first, look);
        ratatui::try_restore()?;
        watched.map(|()| ExitCode::SUCCESS)
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    first: Figures,
    look: impl Fn() -> Result<Figures, CliError>,
) -> Result<(), CliError> {
    let (mut before, mut now, mut trouble, mut first_row) =
        (Figures::default(), first, None::<String>, 0_usize);
    let mut next_look = Instant::now() + EVERY;
    loop {
        let top =
            admin::TopView { before: &before, now: &now, trouble: trouble.as_deref(), first_row };
        terminal.draw(|frame| frame.render_widget(&top, frame.area()))?;
        if event::poll(next_look.saturating_duration_since(Instant::now()))? {
            let Some(key) = event::read()?.as_key_press_event() else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Down | KeyCode::Char('j') => {
                    first_row = (first_row + 1).min(now.routes.len().saturating_sub(1));
                }
                KeyCode::Up | KeyCode::Char('k') => first_row = first_row.saturating_sub(1),
                _ => {}
            }
            continue;
        }
        next_look = Instant::now() + EVERY;
        trouble = look()
            .map(|new| before = std::mem::replace(&mut now, new))
            .err()
            .map(|error| error.to_string());
    }
}

fn printed(top: &admin::TopView<'_>) -> String {
    let mut buffer = Buffer::empty(Rect::new(0, 0, PRINTED_WIDTH, top.height()));
    top.render(buffer.area, &mut buffer);
    let line = |cells: &[ratatui::buffer::Cell]| {
        cells.iter().map(ratatui::buffer::Cell::symbol).collect::<String>().trim_end().to_owned()
    };
    buffer
        .content
        .chunks(PRINTED_WIDTH.into())
        .map(line)
        .collect::<Vec<_>>()
        .join("\n")
        .trim_end()
        .to_owned()
}
