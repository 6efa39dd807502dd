//! A start that cannot go on.

use crate::driver::{Code, cuda};
use crate::process::log;
use gpushare_protocol::settings::BadSetting;

/// Why a start failed: the code for the app and, unless the driver refused, a line for the user.
pub struct Failure(Code, Option<String>);

impl Failure {
    pub fn new(code: Code, line: impl ToString) -> Self {
        Self(code, Some(line.to_string()))
    }

    pub fn report(self) -> Code {
        self.1.inspect(|line| log::once(line));
        self.0
    }
}

impl From<BadSetting> for Failure {
    fn from(bad: BadSetting) -> Self {
        Self::new(cuda::INVALID_VALUE, bad)
    }
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self(code, None)
    }
}
