//! Exports the functions of the demo's sample app, which the demo profiles, so that they keep their
//! names in a stripped binary. A static binary exports nothing, and `scripts/package` keeps them.

fn main() {
    println!("cargo::rerun-if-changed=bin/build.rs");
    if std::env::var("TARGET").is_ok_and(|target| target.contains("linux-gnu")) {
        println!("cargo::rustc-link-arg-bin=fleetcap=-Wl,--export-dynamic-symbol=shop::*");
    }
}
