//! Names the shared library for its ABI, so that programs do not load a later, unlike one.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libreid.so.0");
    }
}
