#[path = "../machine/exports/generate.rs"]
mod exports;

fn main() {
    exports::generate(
        "libnvidia-ml.so.1",
        include_str!("../machine/exports/nvml.txt"),
    );
}
