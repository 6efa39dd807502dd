//! The build step that both simulated libraries share.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

/// Links the library as NVIDIA's is linked, and writes `$OUT_DIR/unsupported.rs`, which declares
/// every name of `list` that no `fn` line under `src/api` does. Returns the list's rows.
pub fn generate<'a>(soname: &str, list: &'a str) -> Vec<(&'a str, Option<&'a str>)> {
    println!("cargo::rerun-if-changed=src/api");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname},-Bsymbolic,-z,nodelete");
    let mut declared = HashSet::new();
    for file in fs::read_dir("src/api").expect("src/api is readable") {
        let text = fs::read_to_string(file.expect("src/api is readable").path()).expect("UTF-8");
        for line in text.lines() {
            let line = line.trim().trim_start_matches("pub extern \"C\" ");
            if let Some((names, _)) = line.strip_prefix("fn ").and_then(|l| l.split_once('(')) {
                declared.extend(names.split('/').map(|name| name.trim().to_owned()));
            }
        }
    }
    let rows: Vec<_> = list
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| {
            line.split_once(' ')
                .map_or((line, None), |(name, rest)| (name, Some(rest)))
        })
        .collect();
    let mut code = String::new();
    for (name, _) in rows.iter().filter(|(name, _)| !declared.contains(*name)) {
        writeln!(code, "unsupported!({name});").expect("a String takes any text");
    }
    write("unsupported.rs", &code);
    rows
}

pub fn write(name: &str, code: &str) {
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out).join(name), code).expect("OUT_DIR is writable");
}
