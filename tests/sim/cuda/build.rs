use std::fmt::Write;

#[path = "../machine/exports/generate.rs"]
mod exports;

fn main() -> std::fmt::Result {
    let rows = exports::generate("libcuda.so.1", include_str!("../machine/exports/cuda.txt"));
    let (mut symbols, mut table) = (String::new(), String::new());
    for (name, version) in rows {
        if let Some(version) = version {
            writeln!(symbols, "pub fn {name}();")?;
            writeln!(
                table,
                "Variant {{ name: {name:?}, since: {version}, function: symbols::{name} }},"
            )?;
        }
    }
    let code = format!(
        "mod symbols {{ unsafe extern \"C\" {{ {symbols} }} }}\n\
         static VARIANTS: &[Variant] = &[{table}];"
    );
    exports::write("variants.rs", &code);
    Ok(())
}
