fn main() {
    // The migrations are embedded by a macro, which cannot tell Cargo about a new file.
    println!("cargo::rerun-if-changed=migrations");
}
