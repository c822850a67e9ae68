//! What is wrong with a config, where, and what to do about it.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, NamedSource};

/// A cause and a hint, not yet tied to a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub cause: String,
    pub hint: Option<String>,
}

impl Fault {
    pub fn new(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: Some(hint.into()) }
    }

    pub fn in_one_line(&self) -> String {
        self.hint.as_ref().map_or(self.cause.clone(), |hint| format!("{} ({hint})", self.cause))
    }

    /// Reverses `Display`, for a fault that had to cross serde as a string.
    pub(super) fn from_message(message: &str) -> Self {
        match message.split_once(HINT_SEPARATOR) {
            Some((cause, hint)) => Self::new(cause, hint),
            None => Self { cause: message.to_owned(), hint: None },
        }
    }
}

const HINT_SEPARATOR: &str = "\n  help: ";

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.hint.iter().try_for_each(|hint| write!(f, "{HINT_SEPARATOR}{hint}"))
    }
}

impl std::error::Error for Fault {}

/// A fault and its place. `Display` is one line for logs; `render` is for people.
#[derive(Debug)]
pub struct ConfigError(Box<Placed>);

#[derive(Debug)]
struct Placed {
    fault: Fault,
    file: PathBuf,
    excerpt: Option<(NamedSource<String>, Range<usize>)>,
}

/// Longer lines are not drawn, because they would fill the screen.
const MAX_DRAWN_LINE: usize = 400;

impl ConfigError {
    pub(super) fn in_file(file: &Path, fault: Fault) -> Self {
        Self(Box::new(Placed { fault, file: file.to_owned(), excerpt: None }))
    }

    pub(super) fn at(file: &Path, text: &str, span: Range<usize>, fault: Fault) -> Self {
        let text = &without_logins(text);
        let start = text.floor_char_boundary(span.start);
        let line_end = text[start..].find('\n').map_or(text.len(), |at| start + at);
        let end = text.floor_char_boundary(span.end).clamp(start, line_end);
        let source = NamedSource::new(file.display().to_string(), text.to_owned());
        Self(Box::new(Placed { fault, file: file.to_owned(), excerpt: Some((source, start..end)) }))
    }

    pub fn render(&self, colour: bool) -> String {
        let theme =
            if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
        let handler =
            GraphicalReportHandler::new_themed(theme).with_context_lines(1).with_wrap_lines(false);
        let mut drawn = String::new();
        if self.0.is_drawable() && handler.render_report(&mut drawn, &*self.0).is_ok() {
            return drawn;
        }
        format!("  × {}: {}\n", self.0.place(), self.0.fault)
    }
}

/// Hides what stands between `://` and `@` on each line, and keeps every place as it was.
fn without_logins(text: &str) -> String {
    let hide = |line: &str| match (line.find("://").map(|at| at + 3), line.rfind('@')) {
        (Some(start), Some(end)) if start < end => {
            [&line[..start], &"*".repeat(end - start), &line[end..]].concat()
        }
        _ => line.to_owned(),
    };
    text.split_inclusive('\n').map(hide).collect()
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.place(), self.0.fault.in_one_line())
    }
}

impl std::error::Error for ConfigError {}

impl Placed {
    fn place(&self) -> String {
        let Some((source, span)) = &self.excerpt else {
            return self.file.display().to_string();
        };
        let before = &source.inner()[..span.start];
        let column = before.rsplit('\n').next().map_or(0, |line| line.chars().count());
        format!("{}:{}:{}", self.file.display(), before.matches('\n').count() + 1, column + 1)
    }

    fn is_drawable(&self) -> bool {
        self.excerpt.as_ref().is_some_and(|(source, span)| {
            let (before, after) = source.inner().split_at(span.start);
            let lengths = [before.rsplit('\n').next(), after.split('\n').next()];
            !after.is_empty() && lengths.iter().flatten().all(|part| part.len() <= MAX_DRAWN_LINE)
        })
    }
}

impl fmt::Display for Placed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fault.cause)
    }
}

impl std::error::Error for Placed {}

impl miette::Diagnostic for Placed {
    fn help<'a>(&'a self) -> Option<Box<dyn fmt::Display + 'a>> {
        Some(Box::new(self.fault.hint.as_ref()?))
    }

    fn source_code(&self) -> Option<&dyn miette::SourceCode> {
        Some(&self.excerpt.as_ref()?.0)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let span = self.excerpt.as_ref()?.1.clone();
        Some(Box::new(std::iter::once(LabeledSpan::underline(span))))
    }
}
