//! Tracks the request and response heads of one HTTP/1 exchange.

use http::{HeaderName, HeaderValue, Version};

use crate::http::header_case::{CaseRecorder, HeaderCase, LineSplitter};
use crate::http::{Body, MAX_FIELDS};

/// The request's head, with header names in the caller's original case.
#[derive(Default)]
pub struct RequestHead {
    header_case: HeaderCase,
    is_expected: bool,
    bytes: Vec<u8>,
    written: usize,
}

impl RequestHead {
    pub fn expect(&mut self, header_case: HeaderCase) {
        self.bytes.clear();
        self.bytes.shrink_to(4096);
        (self.header_case, self.is_expected, self.written) = (header_case, true, 0);
    }

    /// The bytes to write instead of hyper's first slice, until the whole head is written.
    pub fn respelled<'a>(&'a mut self, first: &'a [u8]) -> &'a [u8] {
        if std::mem::take(&mut self.is_expected) {
            self.bytes.extend_from_slice(first);
            self.header_case.apply_to_head(&mut self.bytes);
        }
        self.bytes.get(self.written..).filter(|rest| !rest.is_empty()).unwrap_or(first)
    }

    pub fn advance(&mut self, written: usize) {
        self.written = self.written.saturating_add(written);
    }

    pub fn take_header_case(&mut self) -> HeaderCase {
        std::mem::take(&mut self.header_case)
    }

    /// Rebuilds the request, without its body, from its head. This avoids copying every request in
    /// case it has to be sent again.
    pub fn read_back(&self) -> Option<http::Request<Body>> {
        // The sidecar may have added headers to a request that was at the limit.
        let mut fields = vec![httparse::EMPTY_HEADER; 2 * MAX_FIELDS];
        let mut head = httparse::Request::new(&mut fields);
        head.parse(&self.bytes).ok().filter(httparse::Status::is_complete)?;
        let version = if head.version? == 0 { Version::HTTP_10 } else { Version::HTTP_11 };
        let mut request =
            http::Request::builder().method(head.method?).uri(head.path?).version(version);
        for field in head.headers {
            let value = HeaderValue::from_bytes(field.value).ok()?;
            request = request.header(HeaderName::try_from(field.name).ok()?, value);
        }
        request.body(Body::Empty).ok()
    }
}

/// How much of the response's head has arrived.
#[derive(Default)]
pub struct ResponseHead {
    progress: HeadProgress,
    lines: LineSplitter,
    case_recorder: CaseRecorder,
    /// Stays set for the life of the connection, as it does in hyper.
    pub is_http_1_0: bool,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum HeadProgress {
    Nothing,
    StatusLine,
    Fields {
        is_interim: bool,
    },
    #[default]
    Done,
}

impl ResponseHead {
    pub fn expect(&mut self) {
        self.progress = HeadProgress::Nothing;
    }

    pub fn is_nothing(&self) -> bool {
        self.progress == HeadProgress::Nothing
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        // Most often a final head comes whole, and need not be taken line by line.
        if self.is_nothing()
            && matches!(bytes.strip_prefix(b"HTTP/1.1 "), Some([b'2'..=b'5', ..]))
            && self.case_recorder.note_head(bytes)
        {
            self.progress = HeadProgress::Done;
        }
        while !bytes.is_empty() && self.progress != HeadProgress::Done {
            let line = self.lines.take(&mut bytes);
            self.progress = match (self.progress, line.as_deref()) {
                (HeadProgress::Nothing | HeadProgress::StatusLine, None | Some([]))
                | (HeadProgress::Fields { is_interim: true }, Some([])) => HeadProgress::StatusLine,
                (HeadProgress::Nothing | HeadProgress::StatusLine, Some(line)) => {
                    self.is_http_1_0 |= line.starts_with(b"HTTP/1.0");
                    let status = line.get("HTTP/1.1 ".len()..).unwrap_or_default();
                    HeadProgress::Fields {
                        is_interim: status.starts_with(b"1") && !status.starts_with(b"101"),
                    }
                }
                (HeadProgress::Fields { is_interim: false }, Some([])) => HeadProgress::Done,
                (fields @ HeadProgress::Fields { is_interim: false }, Some(line)) => {
                    self.case_recorder.note(line);
                    fields
                }
                (unchanged, _) => unchanged,
            };
        }
    }

    pub fn take_header_case(&mut self) -> HeaderCase {
        self.case_recorder.take()
    }
}
