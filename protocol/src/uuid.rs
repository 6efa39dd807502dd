//! A GPU's identity, the one thing on which CUDA and NVML agree.

use std::{fmt, str::FromStr};

/// Written as NVML writes it: `GPU-` and 32 hex digits in groups of 8-4-4-4-12.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Uuid(pub u128);

impl Uuid {
    /// From the bytes of a `CUuuid`.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(u128::from_be_bytes(bytes))
    }

    /// Whether the written form begins with `prefix`, in any letter case.
    pub fn starts_with(self, prefix: &str) -> bool {
        let text = self.to_string();
        text.get(..prefix.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (high, low) = ((self.0 >> 64) as u64, self.0 as u64);
        let (a, b, c) = (high >> 32, high as u32 >> 16, high as u16);
        let (d, e) = (low >> 48, low << 16 >> 16);
        write!(f, "GPU-{a:08x}-{b:04x}-{c:04x}-{d:04x}-{e:012x}")
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Uuid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.strip_prefix("GPU-")
            .map(|rest| rest.replace('-', ""))
            .filter(|hex| hex.len() == 32 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
            .and_then(|hex| u128::from_str_radix(&hex, 16).ok())
            .map(Self)
            .ok_or_else(|| "not a GPU's UUID; `nvidia-smi -L` lists them".into())
    }
}

crate::text::serde_as_text!(Uuid);
