//! The grammar of `gpushare top`.

use std::time::Duration;

#[derive(clap::Args)]
pub struct Top {
    /// Print one snapshot, as when the output is no terminal
    #[arg(long)]
    pub once: bool,
    /// Print one snapshot as JSON, the same as that of `status`
    #[arg(long)]
    pub json: bool,
    /// The order of the apps
    #[arg(long, value_name = "BY", default_value = "gpu")]
    pub sort: Sort,
    /// The time between readings
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    pub interval: Duration,
    /// Draw with ASCII only, as when the locale is not UTF-8
    #[arg(long)]
    pub ascii: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.1..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("write a number of seconds from 0.1 to 3600"),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Sort {
    Gpu,
    Memory,
    Time,
    Wait,
    Weight,
    Name,
}
