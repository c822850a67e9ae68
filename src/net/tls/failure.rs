//! Why TLS failed, in the terms that an operator can act on.

use std::error::Error;
use std::io;

use rustls::{AlertDescription as Alert, CertificateError as Certificate};

use super::spiffe::WrongIdentity;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsFailure {
    Expired,
    NotYetValid,
    WrongCa,
    WrongIdentity,
    WrongName,
    NoCertificate,
    BadCertificate,
    /// The peer has refused this sidecar's certificate, as expired.
    OwnExpired,
    OwnWrongCa,
    OwnRefused,
    Protocol,
}

impl TlsFailure {
    /// `None` if TLS is not among the error's causes.
    pub fn behind(error: &(dyn Error + 'static)) -> Option<Self> {
        let inner = match (error.downcast_ref::<io::Error>(), error.downcast_ref::<h2::Error>()) {
            (Some(error), _) => error.get_ref().map(|inner| inner as _),
            (_, Some(error)) => error.get_io().map(|inner| inner as _),
            _ => error.source(),
        };
        error
            .downcast_ref()
            .map(Self::of)
            .or_else(|| inner.map_or_else(|| Self::in_text(error), Self::behind))
    }

    /// The h2 crate keeps only the text of an I/O error.
    fn in_text(error: &dyn Error) -> Option<Self> {
        let text = error.to_string();
        let alerts = [
            Alert::CertificateExpired,
            Alert::UnknownCA,
            Alert::DecryptError,
            Alert::BadCertificate,
            Alert::CertificateUnknown,
            Alert::CertificateRequired,
        ];
        alerts
            .map(rustls::Error::AlertReceived)
            .iter()
            .find(|alert| alert.to_string() == text)
            .map(Self::of)
    }

    fn of(error: &rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(why) => match why {
                Certificate::Expired | Certificate::ExpiredContext { .. } => Self::Expired,
                Certificate::NotValidYet | Certificate::NotValidYetContext { .. } => {
                    Self::NotYetValid
                }
                // A root of the same name with another key fails on the signature.
                Certificate::UnknownIssuer | Certificate::BadSignature => Self::WrongCa,
                Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
                    Self::WrongName
                }
                Certificate::Other(other) if other.0.is::<WrongIdentity>() => Self::WrongIdentity,
                _ => Self::BadCertificate,
            },
            rustls::Error::NoCertificatesPresented => Self::NoCertificate,
            rustls::Error::AlertReceived(Alert::CertificateExpired) => Self::OwnExpired,
            rustls::Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
                Self::OwnWrongCa
            }
            rustls::Error::AlertReceived(
                Alert::BadCertificate | Alert::CertificateUnknown | Alert::CertificateRequired,
            ) => Self::OwnRefused,
            _ => Self::Protocol,
        }
    }

    /// A label, and what it says about the peer.
    pub fn explained(self) -> (&'static str, &'static str) {
        match self {
            Self::Expired => ("expired", "has a certificate that has expired"),
            Self::NotYetValid => ("not_yet_valid", "has a certificate that is not valid yet"),
            Self::WrongCa => ("wrong_ca", "has a certificate from a CA that is not trusted"),
            Self::WrongIdentity => ("wrong_identity", "has a certificate for another identity"),
            Self::WrongName => ("wrong_name", "has a certificate for another host name"),
            Self::NoCertificate => ("no_certificate", "has no certificate"),
            Self::BadCertificate => ("bad_certificate", "has a certificate that cannot be used"),
            Self::OwnExpired => (
                "own_expired",
                "says that this sidecar's certificate has expired, or is not valid yet",
            ),
            Self::OwnWrongCa => {
                ("own_wrong_ca", "does not trust the CA of this sidecar's certificate")
            }
            Self::OwnRefused => ("own_refused", "does not accept this sidecar's certificate"),
            Self::Protocol => ("protocol", "does not speak TLS as expected"),
        }
    }
}
