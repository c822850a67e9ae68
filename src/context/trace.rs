//! The scope's token is carried in `tracestate` (W3C Trace Context), which apps already forward.

use http::{HeaderMap, HeaderValue};

use super::scope::Token;
use crate::http::fields;
use crate::http::trace::{self, OWN_KEY, TRACESTATE};

/// Gives a request a valid trace, with `token` in place of any that it came with.
pub fn enter(headers: &mut HeaderMap, token: Option<Token>) {
    let is_traced = trace::extract(headers).is_some();
    if !is_traced {
        // Sampled, since an app's library would follow a "no" and stop tracing altogether.
        trace::inject(&trace::root(true), headers);
    }
    let own = token.map(|token| {
        let mut member = [0; OWN_KEY.len() + 32];
        member[..OWN_KEY.len()].copy_from_slice(OWN_KEY.as_bytes());
        trace::write_hex(&mut member[OWN_KEY.len()..], &token.to_be_bytes());
        member
    });
    let own = own.as_ref().map(<[u8; _]>::as_slice);
    if fields::has(headers, &TRACESTATE) {
        trace::rewrite_state(headers, own, |member| {
            is_traced && !member.starts_with(OWN_KEY.as_bytes())
        });
    } else if let Some(own) = own.and_then(|own| HeaderValue::from_bytes(own).ok()) {
        headers.insert(TRACESTATE, own);
    }
}

pub fn token(headers: &HeaderMap) -> Option<Token> {
    parse(own_member(headers)?)
}

/// Takes the token out of a message that is leaving the pod.
pub fn leave(headers: &mut HeaderMap) -> Option<Token> {
    let token = parse(own_member(headers)?);
    let members = fields::members(headers, &TRACESTATE);
    let others: Vec<_> = members.filter(|member| !member.starts_with(OWN_KEY.as_bytes())).collect();
    let others = others.join(&b',');
    trace::set_state(headers, others);
    token
}

fn own_member(headers: &HeaderMap) -> Option<&[u8]> {
    fields::members(headers, &TRACESTATE).find_map(|member| member.strip_prefix(OWN_KEY.as_bytes()))
}

fn parse(hex: &[u8]) -> Option<Token> {
    Token::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;
    use crate::http::trace::TRACEPARENT;

    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00";
    const OWN: &str = "nearside=00000000000000000000000000000007";

    fn entered(parents: &[&str], state: &str) -> (String, String) {
        let mut lines: Vec<_> =
            parents.iter().map(|parent| format!("traceparent: {parent}")).collect();
        lines.push(format!("tracestate: {state}"));
        let mut headers = from_lines(&lines.iter().map(String::as_str).collect::<Vec<_>>());
        enter(&mut headers, Some(7));
        let text = |name| headers[name].to_str().unwrap().to_owned();
        (text(TRACEPARENT), text(TRACESTATE))
    }

    #[test]
    fn a_valid_trace_is_kept_and_a_token_from_outside_is_replaced() {
        let kept = entered(&[PARENT], "a=1, nearside=forged,Bad=2,a=3,b@c=4");
        assert_eq!(kept, (PARENT.to_owned(), format!("{OWN},a=1,b@c=4")));
        let later_version = format!("01{}-more", &PARENT[2..]);
        assert_eq!(entered(&[&later_version], "").0, later_version);
    }

    #[test]
    fn an_invalid_trace_is_replaced_and_its_state_dropped() {
        let zero_parent = PARENT.replace("b7ad6b7169203331", &"0".repeat(16));
        let (upper, longer, ff) =
            (PARENT.to_uppercase(), format!("{PARENT}-x"), format!("ff{}", &PARENT[2..]));
        for parents in
            [&[][..], &[PARENT, PARENT], &[&zero_parent], &[&upper], &[&longer], &[&ff], &[""]]
        {
            let (parent, state) = entered(parents, "a=1");
            assert!(
                trace::extract(&from_lines(&[&format!("traceparent: {parent}")])).is_some()
                    && !parent.contains("0af76519"),
                "{parents:?}"
            );
            assert_eq!(state, OWN);
        }
    }

    #[test]
    fn a_full_state_loses_its_oldest_member() {
        let members: Vec<_> = (0..32).map(|number| format!("k{number}=v")).collect();
        assert_eq!(
            entered(&[PARENT], &members.join(",")).1,
            format!("{OWN},{}", members[..31].join(","))
        );
    }

    #[test]
    fn leaving_takes_only_the_token() {
        let mut headers = from_lines(&["tracestate: a=1", &format!("tracestate: {OWN},b=2")]);
        assert_eq!(leave(&mut headers), Some(7));
        assert_eq!(headers, from_lines(&["tracestate: a=1,b=2"]));
    }
}
