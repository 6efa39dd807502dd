//! What a daemon leaves in its lock file, so that the next one can carry on in the same way.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SYSTEM: &[u8] = b"system\n";

#[derive(Default)]
pub struct Record {
    pub system: bool,
    pub config: Option<PathBuf>,
    pub state_folder: Option<PathBuf>,
}

impl Record {
    /// The fields with NUL between them, which no path contains.
    pub fn encode(&self) -> Vec<u8> {
        let [config, state_folder] = [&self.config, &self.state_folder].map(|path| {
            path.as_deref()
                .map_or(&[][..], |path| path.as_os_str().as_bytes())
        });
        let scope = if self.system { SYSTEM } else { &[] };
        [scope, config, state_folder, &[]].join(&0)
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let mut fields = bytes.split(|byte| *byte == 0);
        let system = fields.next() == Some(SYSTEM);
        let mut path = || {
            let path = PathBuf::from(OsStr::from_bytes(fields.next()?));
            path.is_absolute().then_some(path)
        };
        Self {
            system,
            config: path(),
            state_folder: path(),
        }
    }

    /// Fails unless this, the running daemon of `folder`, is all that was asked for.
    pub fn satisfies(
        &self,
        folder: &Path,
        system: bool,
        config: Option<&Path>,
    ) -> Result<(), String> {
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let difference = match (config, self.config.as_deref()) {
            _ if system && !self.system => "is private, so --system".into(),
            (Some(asked), None) => format!("has no configuration file, so {}", asked.display()),
            (Some(asked), Some(used)) if real(asked) != real(used) => {
                format!("uses {}, so {}", used.display(), asked.display())
            }
            _ => return Ok(()),
        };
        Err(format!(
            "the daemon that is already running in {} {difference} was not applied; end it with \
             `gpushare daemon stop`, and try again",
            folder.display()
        ))
    }
}
