//! Rebuilds the crate when a console file changes, which `include_dir!` does not track.

fn main() {
    println!("cargo::rerun-if-changed=console");
}
