//! Draws what a sidecar did between two looks.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Cell, Row, Table, Widget};

use super::figures::{Figures, RouteFigures};
use crate::config::Mode;

const MAX_RULES: usize = 8;
const MAX_REASONS: usize = 8;

pub struct TopView<'a> {
    pub before: &'a Figures,
    pub now: &'a Figures,
    /// Why the figures are old.
    pub trouble: Option<&'a str>,
    pub first_row: usize,
}

impl TopView<'_> {
    /// Enough for every row.
    pub fn height(&self) -> u16 {
        u16::try_from(self.now.routes.len() + self.reason_lines() + self.rule_lines() + 4)
            .unwrap_or(u16::MAX)
    }

    fn rule_lines(&self) -> usize {
        if self.now.rules.is_empty() { 0 } else { self.now.rules.len().min(MAX_RULES) + 2 }
    }

    fn reason_lines(&self) -> usize {
        Some(self.commonest_reasons().len()).filter(|rows| *rows > 0).map_or(0, |rows| rows + 2)
    }

    /// Each with its route, its count between the two looks, and its count in all.
    fn commonest_reasons(&self) -> Vec<(&RouteFigures, &str, u64, u64)> {
        let mut all = Vec::new();
        for route in &self.now.routes {
            let before = self.earlier(route);
            for (reason, &count) in &route.not_saved {
                let before = before.and_then(|own| own.not_saved.get(reason)).copied();
                all.push((
                    route,
                    reason.as_str(),
                    count.saturating_sub(before.unwrap_or(0)),
                    count,
                ));
            }
        }
        all.sort_by_key(|&(_, _, lately, in_all)| std::cmp::Reverse((lately, in_all)));
        all.truncate(MAX_REASONS);
        all
    }

    fn earlier(&self, now: &RouteFigures) -> Option<&RouteFigures> {
        self.before.routes.iter().find(|own| {
            (own.is_inbound, &own.service, &own.route) == (now.is_inbound, &now.service, &now.route)
        })
    }

    /// A sidecar that has restarted counts from zero.
    fn rate(&self, now: u64, before: u64) -> f64 {
        number(now.saturating_sub(before)) / (self.now.seconds - self.before.seconds).max(0.001)
    }

    fn heading(&self) -> [Line<'_>; 2] {
        let now = self.now;
        let total =
            |figures: &Figures, of: fn(&RouteFigures) -> u64| figures.routes.iter().map(of).sum();
        let rate = |of| amount(self.rate(total(now, of), total(self.before, of)));
        let state = match (now.is_draining, now.mode) {
            (true, _) => "draining".red(),
            (_, Mode::Enforce) => "enforce".green(),
            (_, Mode::Observe) => "observe".yellow(),
            (_, Mode::Bypass) => "bypass".red(),
        };
        let calls = format!(
            "   calls a second: {} asked, {} sent",
            rate(|own| own.asked),
            rate(|own| own.sent)
        );
        let problem = self.trouble.or(now.reload_error.as_deref()).unwrap_or_default();
        [
            Line::from(vec![
                plain(&format!("nearside {}  ", now.name)).bold(),
                state,
                calls.into(),
            ]),
            Line::from(plain(problem).red()),
        ]
    }

    fn routes(&self) -> Table<'_> {
        let nothing = RouteFigures::default();
        let mut rows: Vec<_> = self
            .now
            .routes
            .iter()
            .map(|now| (now, self.earlier(now).unwrap_or(&nothing)))
            .collect();
        rows.sort_by_key(|(now, before)| {
            (!now.is_inbound, std::cmp::Reverse(now.requests.saturating_sub(before.requests)))
        });
        let row = |&(now, before): &(&RouteFigures, &RouteFigures)| {
            let rate = |of: fn(&RouteFigures) -> u64| self.rate(of(now), of(before));
            let alarming = |rate: f64| {
                right(amount(rate)).fg(if rate > 0.0 { Color::Red } else { Color::Reset })
            };
            let saved = |of| {
                if rate(of) > 0.0 {
                    format!("{:.0}%", 100.0 * (rate(of) / rate(|own| own.asked)).min(1.0))
                } else {
                    "-".into()
                }
            };
            let wrong = (now.compared > 0).then(|| {
                format!("{:.2}%", 100.0 * number(now.would_be_wrong) / number(now.compared))
            });
            Row::new([
                Cell::from(if now.is_inbound { "in".to_owned() } else { or_other(&now.service) }),
                Cell::from(or_other(&now.route)),
                right(amount(rate(|own| own.requests))),
                right(latency(now, before, 0.5)),
                right(latency(now, before, 0.99)),
                alarming(rate(|own| own.failed)),
                alarming(rate(|own| own.refused)),
                alarming(rate(|own| own.abandoned)),
                right(saved(|own| own.saved)).green(),
                right(saved(|own| own.would_save)).yellow(),
                right(wrong.unwrap_or("-".into())),
            ])
        };
        let numbers = [
            ("REQ/S", 6),
            ("P50", 6),
            ("P99", 6),
            ("ERR/S", 5),
            ("429/S", 5),
            ("499/S", 5),
            ("SAVED", 5),
            ("WOULD", 5),
            ("WRONG", 7),
        ];
        let header = ["TO", "ROUTE"]
            .map(Cell::from)
            .into_iter()
            .chain(numbers.map(|(name, _)| right(name.into())));
        let widths = [Constraint::Fill(2), Constraint::Fill(3)]
            .into_iter()
            .chain(numbers.map(|(_, width)| Constraint::Length(width)));
        Table::new(rows.iter().skip(self.first_row).map(row), widths)
            .header(Row::new(header).style(Style::new().reversed()))
    }

    fn reasons(&self) -> Table<'_> {
        let rows = self.commonest_reasons().into_iter().map(|(route, reason, lately, in_all)| {
            Row::new([
                Cell::from(plain(reason)),
                right(amount(self.rate(lately, 0))),
                right(in_all.to_string()),
                Cell::from(format!("{} {}", or_other(&route.service), or_other(&route.route))),
            ])
        });
        lower_table(rows, ["WHY NOT SAVED", "CALLS/S", "IN ALL", "TO"])
    }

    fn rules(&self) -> Table<'_> {
        let mut rules: Vec<_> = self.now.rules.iter().collect();
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.refusals));
        let rows = rules.into_iter().map(|rule| {
            let before = self.before.rules.iter().find(|own| {
                (&own.kind, &own.name, own.is_observed)
                    == (&rule.kind, &rule.name, rule.is_observed)
            });
            let worst = self
                .now
                .most_limited
                .iter()
                .find(|one| rule.kind == "limit" && one.limit == rule.name);
            Row::new([
                Cell::from(format!(
                    "{} {}{}",
                    rule.kind,
                    rule.name,
                    if rule.is_observed { " (would refuse)" } else { "" }
                )),
                right(amount(self.rate(rule.refusals, before.map_or(0, |own| own.refusals)))),
                right(rule.refusals.to_string()),
                Cell::from(worst.map(|one| plain(&one.name)).unwrap_or_default()),
            ])
        });
        lower_table(rows, ["RULE", "REFUSED/S", "IN ALL", "MOST LIMITED"])
    }
}

/// A table of a name, a rate, a count and a remark.
fn lower_table<'a>(
    rows: impl Iterator<Item = Row<'a>>,
    [name, rate, count, remark]: [&'a str; 4],
) -> Table<'a> {
    let header = Row::new([name.into(), right(rate.into()), right(count.into()), remark.into()]);
    let widths =
        [Constraint::Fill(1), Constraint::Length(9), Constraint::Length(10), Constraint::Fill(1)];
    Table::new(rows, widths)
        .column_spacing(2)
        .header(header.style(Style::new().reversed()).top_margin(1))
}

impl Widget for &TopView<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let lines = |count: usize| Constraint::Length(count.try_into().unwrap_or_default());
        let parts =
            [lines(2), Constraint::Fill(1), lines(self.reason_lines()), lines(self.rule_lines())];
        let [heading, routes, reasons, rules] = area.layout(&Layout::vertical(parts));
        ratatui::text::Text::from_iter(self.heading()).render(heading, buffer);
        self.routes().render(routes, buffer);
        self.reasons().render(reasons, buffer);
        self.rules().render(rules, buffer);
    }
}

/// Within its bucket, a quantile is placed as Prometheus places it.
fn latency(now: &RouteFigures, before: &RouteFigures, quantile: f64) -> String {
    let rank = quantile * number(now.requests.saturating_sub(before.requests));
    let mut below = (0.0, 0.0);
    for (at, &(bound, count)) in now.latency.iter().enumerate().filter(|_| rank > 0.0) {
        let count = number(count.saturating_sub(before.latency.get(at).map_or(0, |own| own.1)));
        if count >= rank {
            let seconds = below.0 + (bound - below.0) * (rank - below.1) / (count - below.1);
            return if seconds < 1.0 {
                format!("{}ms", amount(seconds * 1000.0))
            } else {
                format!("{}s", amount(seconds))
            };
        }
        below = (bound, count);
    }
    if rank > 0.0 { format!(">{}s", below.0) } else { "-".to_owned() }
}

fn amount(value: f64) -> String {
    match value {
        ..=0.0 => "0".to_owned(),
        ..10.0 => format!("{value:.1}"),
        ..10_000.0 => format!("{value:.0}"),
        _ => format!("{:.0}k", value / 1000.0),
    }
}

#[expect(clippy::cast_precision_loss, reason = "it is only shown")]
fn number(count: u64) -> f64 {
    count as f64
}

fn right(text: String) -> Cell<'static> {
    Line::from(text).right_aligned().into()
}

fn or_other(text: &str) -> String {
    if text.is_empty() { "(other)".to_owned() } else { plain(text) }
}

/// A name must not be able to steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}
