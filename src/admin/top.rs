//! Draws a report in a terminal.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Cell, Row, Table, Widget};

use super::figures::Figures;
use super::report::{Quantile, Report, TrafficRow, TrafficWindow};
use crate::config::Mode;

const MAX_LOWER_ROWS: usize = 8;
const MAX_TROUBLES: usize = 4;
const NUMBERS: [(&str, u16); 9] = [
    ("REQ/S", 6),
    ("P50", 6),
    ("P99", 6),
    ("ERR/S", 5),
    ("REF/S", 5),
    ("499/S", 5),
    ("SAVED", 5),
    ("WOULD", 5),
    ("WRONG", 7),
];

pub struct TopView<'a> {
    pub report: &'a Report,
    pub sidecars: &'a [&'a Figures],
    /// What the figures lack, or why they are old.
    pub troubles: &'a [String],
    pub is_stale: bool,
    pub first_row: usize,
}

impl TopView<'_> {
    /// Enough for every route.
    pub fn height(&self) -> u16 {
        let fixed: usize = self.fixed_lines().iter().sum();
        u16::try_from(fixed + self.report.routes.len() + 2).unwrap_or(u16::MAX)
    }

    fn fixed_lines(&self) -> [usize; 4] {
        let lower = |rows: usize| if rows == 0 { 0 } else { rows.min(MAX_LOWER_ROWS + 1) + 2 };
        [
            self.heading().len(),
            lower(self.report.backends.len()),
            lower(self.reasons().len()),
            lower(self.report.rules.len()),
        ]
    }

    fn has_several(&self) -> bool {
        self.sidecars.iter().any(|own| own.name != self.sidecars[0].name)
    }

    fn heading(&self) -> Vec<Line<'_>> {
        let name = match self.sidecars {
            [only] => only.name.clone(),
            all => format!("{} sidecars", all.len()),
        };
        let mut states: Vec<_> = self.sidecars.iter().map(|own| state_of(own)).collect();
        states.sort_by_key(|(word, _)| *word);
        states.dedup();
        let calls = self.report.outbound.per_second.as_ref();
        let [asked, sent] = [calls.map(|own| own.asked), calls.map(|own| own.sent)].map(amount);
        let mut first = Line::from(plain(&format!("nearside {name} ")).bold());
        first.extend(states.into_iter().map(|(word, colour)| format!(" {word}").fg(colour)));
        first.push_span(format!("   calls a second: {asked} asked, {sent} sent"));
        let saved = self.report.outbound.in_all.saved_share;
        first.extend(saved.map(|_| format!("   {} saved in all", percent(saved, 0)).green()));
        let of_sidecars =
            self.sidecars.iter().flat_map(|own| own.reload_error.iter().chain(&own.notice));
        let troubles =
            self.troubles.iter().chain(of_sidecars).map(|own| Line::from(plain(own).red()));
        let more = |count| Line::from(format!("and {count} more").red());
        let mut lines: Vec<_> =
            [first].into_iter().chain(cut(troubles.collect(), MAX_TROUBLES, more)).collect();
        lines.resize(lines.len().max(2), Line::default());
        lines
    }

    fn routes(&self, room: usize) -> Table<'_> {
        let row = |row: &TrafficRow| {
            let recent = row.traffic.per_second.as_ref();
            let rate = |of: fn(&TrafficWindow) -> f64| recent.map(of);
            let alarming = |rate| {
                right(amount(rate)).fg(if rate > Some(0.0) { Color::Red } else { Color::Reset })
            };
            let names = [
                self.has_several().then(|| or_other(&row.sidecar)),
                Some(if row.is_inbound { "in".to_owned() } else { or_other(&row.service) }),
                Some(or_other(&row.route)),
            ];
            Row::new(names.into_iter().flatten().map(Cell::from).chain([
                right(amount(rate(|own| own.requests))),
                right(latency(recent.and_then(|own| own.p50))),
                right(latency(recent.and_then(|own| own.p99))),
                alarming(rate(|own| own.failed)),
                alarming(rate(|own| own.refused)),
                alarming(rate(|own| own.abandoned)),
                right(percent(recent.and_then(|own| own.saved_share), 0)).green(),
                right(percent(recent.and_then(|own| own.would_save_share), 0)).yellow(),
                right(percent(row.traffic.in_all.wrong_share, 2)),
            ]))
        };
        let longest = |name: fn(&TrafficRow) -> &String| {
            let length = self.report.routes.iter().map(|own| name(own).chars().count()).max();
            Constraint::Fill(length.unwrap_or(0).clamp(7, 80).try_into().unwrap_or_default())
        };
        let names = [
            self.has_several().then(|| ("FROM", longest(|own| &own.sidecar))),
            Some(("TO", longest(|own| &own.service))),
            Some(("ROUTE", longest(|own| &own.route))),
        ];
        let names = names.into_iter().flatten().map(|(name, width)| (Cell::from(name), width));
        let numbers = NUMBERS.map(|(name, width)| (right(name.into()), Constraint::Length(width)));
        let (header, widths): (Vec<_>, Vec<_>) = names.chain(numbers).unzip();
        let rows = self.report.routes.iter().skip(self.first_row).map(row).collect();
        Table::new(cut(rows, room.saturating_sub(2), more_rows), widths)
            .header(Row::new(header).style(Style::new().reversed()))
    }

    /// Those that are failing come first, with their service's other backends.
    fn backends(&self) -> Table<'_> {
        let all = &self.report.backends;
        let is_failing =
            |service| all.iter().any(|own| own.service == service && own.failing_share > Some(0.0));
        let mut rows: Vec<_> = all.iter().collect();
        rows.sort_by_cached_key(|own| !is_failing(own.service.clone()));
        let rows = rows.into_iter().map(|own| {
            let recent = own.traffic.per_second.as_ref();
            let failed = |share| {
                right(percent(share, 1)).fg(if share > Some(0.0) {
                    Color::Red
                } else {
                    Color::Reset
                })
            };
            Row::new([
                plain(&own.service).into(),
                plain(&own.backend).into(),
                right(percent(own.share, 0)),
                right(amount(recent.map(|own| own.requests))),
                right(latency(recent.and_then(|own| own.p50))),
                right(latency(recent.and_then(|own| own.p99))),
                failed(own.failing_share),
                failed(own.failed_share),
            ])
        });
        let numbers =
            ["SHARE", "SENT/S", "P50", "P99", "ERRORS", "IN ALL"].map(|name| right(name.into()));
        let header = Row::new(["SERVICE".into(), "BACKEND".into()].into_iter().chain(numbers));
        let widths = [Constraint::Fill(1); 2].into_iter().chain([Constraint::Length(6); 6]);
        Table::new(cut(rows.collect(), MAX_LOWER_ROWS, more_rows), widths)
            .header(header.style(Style::new().reversed()).top_margin(1))
    }

    fn reasons(&self) -> Vec<Row<'_>> {
        let mut all = Vec::new();
        for row in &self.report.routes {
            for (reason, &in_all) in &row.traffic.in_all.not_saved {
                let rate = row
                    .traffic
                    .per_second
                    .as_ref()
                    .map(|own| own.not_saved.get(reason).copied().unwrap_or(0.0));
                all.push((reason, rate, in_all, row));
            }
        }
        all.sort_by(|a, b| {
            b.1.unwrap_or(0.0).total_cmp(&a.1.unwrap_or(0.0)).then(b.2.total_cmp(&a.2))
        });
        let row = |(reason, rate, in_all, row): (&String, _, f64, &TrafficRow)| {
            let to = format!(
                "{}{} {}",
                self.owner(&row.sidecar, " → "),
                or_other(&row.service),
                or_other(&row.route)
            );
            Row::new([
                plain(reason).into(),
                right(amount(rate)),
                right(in_all.to_string()),
                to.into(),
            ])
        };
        all.into_iter().map(row).collect()
    }

    fn rules(&self) -> Vec<Row<'_>> {
        let rows = self.report.rules.iter().map(|rule| {
            let observed = if rule.is_observed { " (would refuse)" } else { "" };
            Row::new([
                plain(&format!(
                    "{}{} {}{observed}",
                    self.owner(&rule.sidecar, ": "),
                    rule.kind,
                    rule.name
                ))
                .into(),
                right(amount(rule.per_second)),
                right(rule.in_all.to_string()),
                rule.most_limited.as_deref().map(plain).unwrap_or_default().into(),
            ])
        });
        rows.collect()
    }

    fn owner(&self, sidecar: &str, then: &str) -> String {
        if self.has_several() { or_other(sidecar) + then } else { String::new() }
    }
}

impl Widget for &TopView<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let [above, for_backends, for_reasons, for_rules] = self
            .fixed_lines()
            .map(|count| Constraint::Length(count.try_into().unwrap_or_default()));
        let [heading, routes, backends, reasons, rules] = area.layout(&Layout::vertical([
            above,
            Constraint::Fill(1),
            for_backends,
            for_reasons,
            for_rules,
        ]));
        Text::from(self.heading()).render(heading, buffer);
        self.routes(routes.height.into()).render(routes, buffer);
        self.backends().render(backends, buffer);
        lower_table(self.reasons(), ["WHY NOT SAVED", "CALLS/S", "IN ALL", "TO"])
            .render(reasons, buffer);
        lower_table(self.rules(), ["RULE", "REFUSED/S", "IN ALL", "MOST LIMITED"])
            .render(rules, buffer);
        if self.is_stale {
            buffer.set_style(routes.union(rules), Style::new().dim().fg(Color::Reset));
        }
    }
}

fn state_of(sidecar: &Figures) -> (&'static str, Color) {
    match sidecar.mode {
        _ if sidecar.is_drained => ("drained", Color::Red),
        _ if sidecar.is_draining => ("draining", Color::Red),
        Mode::Enforce => ("enforce", Color::Green),
        Mode::Observe => ("observe", Color::Yellow),
        Mode::Bypass => ("bypass", Color::Red),
    }
}

/// A table of a name, a rate, a count and a remark.
fn lower_table<'a>(rows: Vec<Row<'a>>, [name, rate, count, remark]: [&'a str; 4]) -> Table<'a> {
    let header = Row::new([name.into(), right(rate.into()), right(count.into()), remark.into()]);
    let widths =
        [Constraint::Fill(1), Constraint::Length(9), Constraint::Length(10), Constraint::Fill(1)];
    Table::new(cut(rows, MAX_LOWER_ROWS, more_rows), widths)
        .column_spacing(2)
        .header(header.style(Style::new().reversed()).top_margin(1))
}

/// What is cut is counted in one more line.
fn cut<T>(mut all: Vec<T>, most: usize, more: impl Fn(usize) -> T) -> Vec<T> {
    if all.len() > most + 1 {
        let hidden = all.split_off(most).len();
        all.push(more(hidden));
    }
    all
}

fn more_rows<'a>(count: usize) -> Row<'a> {
    Row::new([format!("+{count} more")]).dim()
}

fn latency(quantile: Option<Quantile>) -> String {
    match quantile {
        None => "-".to_owned(),
        Some(Quantile { seconds, is_over: true }) => format!(">{seconds}s"),
        Some(Quantile { seconds, .. }) if seconds < 1.0 => {
            format!("{}ms", amount(Some(seconds * 1000.0)))
        }
        Some(Quantile { seconds, .. }) => format!("{}s", amount(Some(seconds))),
    }
}

fn amount(value: Option<f64>) -> String {
    match value {
        None => "-".to_owned(),
        Some(..=0.0) => "0".to_owned(),
        Some(value @ ..10.0) => format!("{value:.1}"),
        Some(value @ ..10_000.0) => format!("{value:.0}"),
        Some(value) => format!("{:.0}k", value / 1000.0),
    }
}

fn percent(share: Option<f64>, digits: usize) -> String {
    share.map_or("-".to_owned(), |share| format!("{:.digits$}%", 100.0 * share))
}

fn right(text: String) -> Cell<'static> {
    Line::from(text).right_aligned().into()
}

fn or_other(text: &str) -> String {
    if text.is_empty() { "(other)".to_owned() } else { plain(text) }
}

/// A name must not be able to steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}
