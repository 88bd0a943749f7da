//! Passes the target triple on to `webhook-tap version`. Cargo tells only build scripts.

fn main() -> Result<(), std::env::VarError> {
    println!("cargo::rustc-env=TARGET={}", std::env::var("TARGET")?);
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
