//! The caller and the headers of a request, which its calls inherit.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::fact::{put_part, take_part};
use crate::config;
use crate::http::Caller;

pub struct CarriedNames {
    headers: Vec<HeaderName>,
    customer: Vec<HeaderName>,
    user: Vec<HeaderName>,
    plan: Vec<HeaderName>,
}

#[derive(Default)]
pub struct Carried {
    caller: Caller,
    headers: SmallVec<[(HeaderName, HeaderValue); 2]>,
}

impl CarriedNames {
    pub fn new(context: &config::Context, caller: &config::Caller) -> Self {
        Self {
            headers: context.headers.iter().map(|name| name.0.clone()).collect(),
            customer: config::Source::headers(&caller.customer),
            user: config::Source::headers(&caller.user),
            plan: config::Source::headers(&caller.plan),
        }
    }

    pub fn take_from(&self, headers: &HeaderMap, caller: Caller) -> Carried {
        let lines = |name: &HeaderName| {
            let name = name.clone();
            headers.get_all(&name).into_iter().map(move |value| (name.clone(), value.clone()))
        };
        Carried { caller, headers: self.headers.iter().flat_map(lines).collect() }
    }
}

impl Carried {
    pub fn of(caller: Caller) -> Self {
        Self { caller, headers: SmallVec::new() }
    }

    /// For what another pod has sealed. Whether users belong to customers is this one's setting.
    pub fn named_like(mut self, local: &Caller) -> Self {
        self.caller.has_customers = local.has_customers;
        self
    }

    /// A caller who is in doubt is written as nobody.
    pub fn encode(&self, output: &mut Vec<u8>) -> Option<()> {
        let Caller { customer, user, plan, is_ambiguous, .. } = &self.caller;
        for name in [customer, user, plan] {
            let name = name.as_ref().filter(|_| !is_ambiguous);
            put_part(output, name.map_or(b"", HeaderValue::as_bytes))?;
        }
        self.headers.iter().try_for_each(|(name, value)| {
            put_part(output, name.as_ref())?;
            put_part(output, value.as_bytes())
        })
    }

    pub fn decode(mut input: Bytes) -> Option<Self> {
        let value = |input: &mut Bytes| HeaderValue::from_maybe_shared(take_part(input)?).ok();
        let mut name = || value(&mut input).map(|own| Some(own).filter(|own| !own.is_empty()));
        let (customer, user, plan) = (name()?, name()?, name()?);
        let mut own = Self::of(Caller { customer, user, plan, ..Caller::default() });
        while !input.is_empty() {
            let name = HeaderName::from_bytes(&take_part(&mut input)?).ok()?;
            own.headers.push((name, value(&mut input)?));
        }
        Some(own)
    }

    /// A call that names another caller inherits nothing, since a mix would identify a third
    /// caller.
    pub fn complete(&self, named: Caller) -> Caller {
        let agrees = |[customer, user]: [&Option<HeaderValue>; 2]| {
            (customer.is_none() || *customer == self.caller.customer)
                && (user.is_none() || *user == self.caller.user)
        };
        let is_for_served = !named.is_ambiguous
            && agrees([&named.customer, &named.user])
            && named.alleged.as_ref().is_none_or(|alleged| agrees(alleged.each_ref()));
        if is_for_served { self.caller.clone() } else { named }
    }

    pub fn add_to(&self, headers: &mut HeaderMap, caller: &Caller, names: &CarriedNames) {
        for (sources, value) in [
            (&names.customer, &caller.customer),
            (&names.user, &caller.user),
            (&names.plan, &caller.plan),
        ] {
            if let (Some(name), Some(value)) = (sources.first(), value)
                && !sources.iter().any(|source| headers.contains_key(source))
            {
                headers.insert(name, value.clone());
            }
        }
        let absent = self.headers.iter().filter(|(name, _)| !headers.contains_key(name));
        for (name, value) in absent.collect::<SmallVec<[_; 4]>>() {
            headers.append(name, value.clone());
        }
    }
}
