//! Links a debug build at a fixed address. The tests start the program thousands of times, and as position-independent
//! code it would apply some 250,000 relocations each time. A release build keeps its random address.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("PROFILE").is_ok_and(|profile| profile == "debug") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
