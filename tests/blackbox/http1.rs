//! HTTP/1, with the test playing both the caller and the app.

mod bulk;
mod connections;
mod failures;
mod fidelity;
mod framing;
mod hang_ups;
mod refusals;
mod uploads;

const GET: &str = "GET / HTTP/1.1\r\nHost: app\r\n\r\n";
const POST: &str = "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 3\r\n\r\npay";
const CHUNKED_POST: &str = "POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const CHUNKED_OK: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
